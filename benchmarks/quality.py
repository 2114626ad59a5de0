"""Perplexity, and KL divergence from bfloat16, of each precision on real text.

The text is the prose of Python's own manual, which every Python carries. The baseline for int4 is
a simulation of llama.cpp's Q4_0: its rounding of the layers' weights, run in full precision
otherwise, which flatters it.
"""

import argparse
import math
from array import array
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch

from stoker.checkpoint.source import find_model
from stoker.config import CacheConfig, Config, ModelConfig
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops.interface.quantization import QuantizedTensor
from stoker.scheduler.output import BlockTables, TokenBatch
from stoker.text.tokenizer import Tokenizer
from stoker.weights.sharding import Shape, ShardSpec
from stoker.weights.sources import WeightSource
from stoker.worker.forward_runner import ForwardRunner
from stoker.worker.setup import set_up_worker

WINDOW = 512
BASELINE = "bfloat16"
SIMULATED = "Q4_0, simulated"
PRECISIONS: dict[str, dict[str, Any]] = {
    BASELINE: {},
    "fp8 cache": {"cache": "fp8"},
    "w8a8": {"quantization": "w8a8"},
    "w4a8": {"quantization": "w4a8"},
    SIMULATED: {"dtype": "float16"},
}


class RoundedToQ4(WeightSource):
    """A weight source that rounds the layers' weights as Q4_0 does.

    In each block of 32, the value of largest magnitude becomes -8, in a range of -8 to 7.
    """

    def __init__(self, source: WeightSource) -> None:
        self._source = source

    def stored_bytes(self, name: str, shape: Shape) -> int:
        return self._source.stored_bytes(name, shape)

    def read_quantized(
        self, name: str, shape: Shape, cut: ShardSpec | None = None
    ) -> QuantizedTensor:
        return self._source.read_quantized(name, shape, cut)

    def read_chunks(
        self, name: str, shape: Shape, cut: ShardSpec | None = None
    ) -> Iterator[torch.Tensor]:
        for rows in self._source.read_chunks(name, shape, cut):
            if name.endswith("_proj.weight"):
                blocks = rows.float().unflatten(1, (-1, 32))
                step = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
                q = (blocks / step).nan_to_num().round().clamp(-8, 7)
                rows = (q * step.half()).flatten(1)
            yield rows


def load(model: str, precision: str) -> ForwardRunner:
    options = dict(PRECISIONS[precision])
    cache = CacheConfig(
        cache_dtype=options.pop("cache", None), num_gpu_blocks_override=WINDOW // 16
    )
    config = Config(model=ModelConfig(name=model, max_model_len=WINDOW, **options), cache=cache)
    directories = [find_model(config.model)]
    heartbeat = Heartbeat()
    setup = set_up_worker(config, directories)
    (source,) = setup.open_weights(directories)
    setup.load_weights([RoundedToQ4(source) if precision == SIMULATED else source], heartbeat.tick)
    setup.initialize_cache(heartbeat)
    return ForwardRunner(setup.model, setup.plan, 1, enforce_eager=True)


def logprobs(runner: ForwardRunner, token_ids: list[int]) -> torch.Tensor:
    block_tables = BlockTables(array("i", range(WINDOW // 16)), offsets=[0])
    batch = TokenBatch([0], [len(token_ids)], array("i", token_ids), {0: block_tables})
    return runner.launch(batch, is_decode=True)().log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=40 * WINDOW)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = Tokenizer(find_model(ModelConfig(name=options.model)))
    lines = dict.fromkeys(line for topic in topics.values() for line in topic.split("\n\n"))
    token_ids = tokenizer.encode("\n\n".join(lines), special=False)[: options.tokens + 1]
    runners = {precision: load(options.model, precision) for precision in PRECISIONS}

    losses, divergences = dict.fromkeys(runners, 0.0), dict.fromkeys(runners, 0.0)
    for start in range(0, len(token_ids) - 1, WINDOW):
        window = token_ids[start : start + WINDOW + 1]
        for precision, runner in runners.items():
            found = logprobs(runner, window[:-1])
            if precision == BASELINE:
                baseline_logprobs = found
                baseline_probs = found.exp()
            losses[precision] -= float(found[range(len(found)), window[1:]].sum())
            divergences[precision] += float((baseline_probs * (baseline_logprobs - found)).sum())

    count = len(token_ids) - 1
    print(f"{options.model}, {count:,} tokens in windows of {WINDOW}\n")
    print("| Precision | Perplexity | Change | KL divergence |\n|---|---|---|---|")
    for name in runners:
        change = math.exp((losses[name] - losses[BASELINE]) / count) - 1
        perplexity = math.exp(losses[name] / count)
        print(f"| {name} | {perplexity:.3f} | {change:+.2%} | {divergences[name] / count:.4f} |")


if __name__ == "__main__":
    main()
