"""What the front and the scheduler cost beside the model, with 256 streams in w4a8."""

import asyncio
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from own_server import Server, serving
from scenarios import Stream, ids, main
from workloads import SAMPLING

from stoker.checkpoint.source import find_model
from stoker.config import ModelConfig

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.inline import load_replica, submit

STREAMS = 256
SECONDS = 20
STEPS = 15


def _processor_seconds(server: Server) -> tuple[float, float]:
    """Of the front, and of all."""
    used = [(each.name(), sum(each.cpu_times()[:2])) for each in server.family]
    return sum(t for name, t in used if name == "stoker-front"), sum(t for _, t in used)


async def front(model: str, flags: list[str]) -> None:
    """Its share of a real server's processor time."""
    command = (model, "--quantization", "w4a8", "--max-num-seqs", str(STREAMS), *flags)
    async with serving(*command) as server:
        body = SAMPLING | {"max_tokens": 400}
        streams = [Stream(server, prompt=ids(8, seed), **body) for seed in range(STREAMS)]
        for stream in streams:
            await stream.reaches(2)
        before, tokens = _processor_seconds(server), sum(len(s.times) for s in streams)
        await asyncio.sleep(SECONDS)
        own, whole = (b - a for a, b in zip(before, _processor_seconds(server), strict=True))
        tokens = sum(len(stream.times) for stream in streams) - tokens
        running = await server.metric("vllm:num_requests_running")
        print(f"{running:.0f} streams, {tokens / SECONDS:.0f} tokens/s, front {own / whole:.1%}")
        for stream in streams:
            stream.task.cancel()


async def scheduler(model: str, _: list[str]) -> None:
    """All of a step but the model and the sampler. Every other thread waits for it."""
    folder = find_model(ModelConfig(name=model))
    replica = load_replica(folder, quantization="w4a8", seqs=STREAMS, blocks=4096)
    computing: list[float] = []

    def timed(work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **more: Any) -> Any:
            began = time.perf_counter()
            result = work(*arguments, **more)
            computing.append(time.perf_counter() - began)
            return timed(result) if callable(result) else result

        return run

    replica._runner.launch = timed(replica._runner.launch)
    replica._steps._sampler.sample = timed(replica._steps._sampler.sample)
    for waiting in (200, 2000):
        for number in range(len(replica.numbers), STREAMS + waiting):
            replica.take(submit(number, ids(8, number), max_tokens=200, seed=number, top_k=40))
        while len(replica.scheduler.running) < STREAMS:
            list(replica.step())
        steps = []
        for _step in range(STEPS):
            computing.clear()
            began = time.perf_counter()
            list(replica.step())
            seconds = time.perf_counter() - began
            steps.append((seconds - sum(computing), seconds))
        own, whole = map(median, zip(*steps, strict=True))
        print(f"{waiting:,} waiting: {own * 1e3:.1f} ms of {whole * 1e3:.0f}, or {own / whole:.1%}")


SCENARIOS = {each.__name__: each for each in (front, scheduler)}


if __name__ == "__main__":
    main(SCENARIOS, __doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
