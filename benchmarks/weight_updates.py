"""Measures a weight update, a sleep and a wake-up, and the memory that a sleep gives back.

Usage: python benchmarks/weight_updates.py MODEL [--rounds N]
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from stoker import LLM, SamplingParams
from stoker.inputs import TokensPrompt

MIB = 1 << 20
NUM_PROMPTS = 8
PROMPT_TOKENS = 512


def measure_memory() -> int:
    """The proportional set size of the engine's processes."""
    total = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    folder = arguments.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors"])
    shards = Path(folder).glob("*.safetensors")
    tensors = [item for shard in shards for item in load_file(shard).items()]
    prompts = [TokensPrompt(prompt_token_ids=[100 + i] * PROMPT_TOKENS) for i in range(NUM_PROMPTS)]
    results: dict[str, list[float]] = defaultdict(list)

    def timed(name: str, work: Callable[[], object]) -> object:
        started_at = time.perf_counter()
        result = work()
        results[f"{name}, s"].append(time.perf_counter() - started_at)
        return result

    def sleep(level: int) -> None:
        llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
        before = measure_memory()
        reported = timed(f"sleep at level {level}", lambda: llm.sleep(level))
        assert isinstance(reported, int)
        after = measure_memory()
        results[f"level {level}: reported, MiB"].append(reported / MIB)
        results[f"level {level}: measured, MiB"].append((before - after) / MIB)
        results[f"level {level}: left, MiB"].append(after / MIB)

    def reload(**source: object) -> None:
        llm.collective_rpc("reload_weights", kwargs=source)

    started_at = time.perf_counter()
    llm = LLM(folder, max_model_len=2048)
    results["start, s"].append(time.perf_counter() - started_at)
    for _ in range(arguments.rounds):
        timed("update from a folder", lambda: reload(weights_path=folder))
        sleep(1)
        timed("wake-up", llm.wake_up)
        sleep(2)
        timed("update from tensors, asleep", lambda: reload(weights_iterator=iter(tensors)))
        llm.wake_up()
    for name, values in results.items():
        low, middle, high = min(values), statistics.median(values), max(values)
        print(f"{name:32} {middle:9.2f}  ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
