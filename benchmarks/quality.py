"""Perplexity, and KL divergence from bfloat16, of each precision on real text.

The text is the prose of Python's own manual, which every Python carries. With --gguf, llama.cpp
computes its own row. As there, only the second half of each window is scored.
"""

import argparse
import math
import subprocess
from array import array
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from stoker.checkpoint.source import find_model
from stoker.config import CacheConfig, Config, ModelConfig, SchedulerConfig
from stoker.ipc.heartbeat import Heartbeat
from stoker.scheduler.output import BlockTables, TokenBatch
from stoker.text.tokenizer import Tokenizer
from stoker.worker.forward_runner import ForwardRunner
from stoker.worker.setup import set_up_worker

WINDOW = 512
SCORED = slice(WINDOW // 2, WINDOW - 1)  # The positions whose predictions count.
BASELINE = "bfloat16"
PRECISIONS: dict[str, dict[str, Any]] = {
    BASELINE: {},
    "fp8-cache": {"cache": "fp8"},
    "w8a8": {"quantization": "w8a8"},
    "w4a8": {"quantization": "w4a8"},
}


def load(model: str, precision: str) -> tuple[ForwardRunner, int]:
    """The model in this precision, and the size of its weights before any compression."""
    options = dict(PRECISIONS[precision])
    cache = CacheConfig(
        cache_dtype=options.pop("cache", None), num_gpu_blocks_override=WINDOW // 16
    )
    config = Config(
        model=ModelConfig(name=model, max_model_len=WINDOW, **options),
        cache=cache,
        scheduler=SchedulerConfig(max_num_batched_tokens=WINDOW),
    )
    directories = [find_model(config.model)]
    heartbeat = Heartbeat()
    setup = set_up_worker(config, directories)
    setup.load_weights(setup.open_weights(directories), heartbeat.tick)
    setup.initialize_cache(heartbeat)
    return ForwardRunner(setup.model, setup.plan, 1, enforce_eager=True), setup.plan.weight_bytes


def stoker_logprobs(runner: ForwardRunner, windows: list[list[int]]) -> Iterator[torch.Tensor]:
    block_tables = BlockTables(array("i", range(WINDOW // 16)), offsets=[0])
    for window in windows:
        hidden = runner.launch(TokenBatch([0], [WINDOW], array("i", window), {0: block_tables}))()
        yield runner.model.compute_logits(hidden[SCORED]).log_softmax(-1)


def llama_cpp_logprobs(
    program: str, gguf: Path, text: str, windows: list[list[int]]
) -> Iterator[torch.Tensor]:
    """Run llama-perplexity, and read the logprobs that it saves for its own KL divergence.

    It raises any that are over 16 below the largest, which can only lower its divergence.
    """
    with TemporaryDirectory() as directory:
        text_file, saved = Path(directory, "text"), Path(directory, "logprobs")
        text_file.write_text(text, encoding="utf-8")
        sizes = ["-c", str(WINDOW), "--chunks", str(len(windows)), "--no-escape"]
        files = ["-m", gguf, "-f", text_file, "--kl-divergence-base", saved]
        subprocess.run([program, *sizes, *files], check=True, capture_output=True)
        with saved.open("rb") as file:
            *_, vocab_size, num_windows = np.fromfile(file, np.int32, 5)
            if np.fromfile(file, np.int32, num_windows * WINDOW).tolist() != list(chain(*windows)):
                raise SystemExit("llama.cpp tokenized the text differently.")
            # A row is a scale and an offset in float32, and then 16 bits for each token.
            shape = SCORED.stop - SCORED.start, 4 + vocab_size + vocab_size % 2
            for _ in windows:
                rows = np.fromfile(file, np.uint16, math.prod(shape)).reshape(shape)
                scale, offset = np.split(rows[:, :4].copy().view(np.float32), 2, axis=1)
                yield torch.from_numpy(rows[:, 4 : 4 + vocab_size] * scale + offset)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--windows", type=int, default=24)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="of the same model")
    parser.add_argument("--llama-perplexity", default="llama-perplexity", metavar="PROGRAM")
    options = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = Tokenizer(find_model(ModelConfig(name=options.model)))
    paragraphs = dict.fromkeys(each for topic in topics.values() for each in topic.split("\n\n"))
    text = "\n\n".join(paragraphs)
    token_ids = tokenizer.encode(text, special=False)
    windows = [token_ids[i * WINDOW : (i + 1) * WINDOW] for i in range(options.windows)]

    sources, sizes = {}, {}
    for name in dict.fromkeys([BASELINE, *options.precisions]):
        runner, sizes[name] = load(options.model, name)
        sources[name] = stoker_logprobs(runner, windows)
    for gguf in options.gguf:
        sources[gguf.name] = llama_cpp_logprobs(options.llama_perplexity, gguf, text, windows)
        sizes[gguf.name] = gguf.stat().st_size

    losses, divergences = dict.fromkeys(sources, 0.0), dict.fromkeys(sources, 0.0)
    for window, *results in zip(windows, *sources.values(), strict=True):
        baseline, targets = results[0], window[SCORED.start + 1 :]
        for name, found in zip(sources, results, strict=True):
            losses[name] -= float(found[range(len(found)), targets].sum())
            divergences[name] += float((baseline.exp() * (baseline - found)).sum())

    count = len(windows) * (SCORED.stop - SCORED.start)
    print(f"{options.model}, {count:,} tokens in windows of {WINDOW}\n")
    print(
        "| Precision | Weights, MB | Perplexity | Change | KL divergence |\n|---|---|---|---|---|"
    )
    for name in sources:
        change = math.exp((losses[name] - losses[BASELINE]) / count) - 1
        perplexity, divergence = math.exp(losses[name] / count), divergences[name] / count
        print(
            f"| {name} | {sizes[name] / 1e6:,.1f} | {perplexity:.3f} | {change:+.2%} "
            f"| {divergence:.4f} |"
        )


if __name__ == "__main__":
    main()
