"""What the API server and the scheduler cost beside the model, with 256 streams in w4a8."""

import asyncio
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from own_server import Server, serving
from scenarios import CompletionStream, main, random_ids
from workloads import SAMPLING

from stoker.checkpoint.source import find_model
from stoker.config import ModelConfig

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.in_process import load_engine_core, make_request

STREAMS = 256
SECONDS = 20
STEPS = 15


def _cpu_seconds(server: Server) -> tuple[float, float]:
    """The CPU time of the API server, and of all the server's processes."""
    used = [(each.name(), sum(each.cpu_times()[:2])) for each in server.processes]
    return sum(t for name, t in used if name == "stoker-api"), sum(t for _, t in used)


async def api_server(model: str, flags: list[str]) -> None:
    """Measure the API server's part of a real server's CPU time."""
    command = (model, "--quantization", "w4a8", "--max-num-seqs", str(STREAMS), *flags)
    async with serving(*command) as server:
        body = SAMPLING | {"max_tokens": 400}
        streams = [
            CompletionStream(server, prompt=random_ids(8, seed), **body) for seed in range(STREAMS)
        ]
        for stream in streams:
            await stream.wait_for_tokens(2)
        before = _cpu_seconds(server)
        tokens = sum(len(stream.times) for stream in streams)
        await asyncio.sleep(SECONDS)
        own, whole = (b - a for a, b in zip(before, _cpu_seconds(server), strict=True))
        tokens = sum(len(stream.times) for stream in streams) - tokens
        running = await server.metric("vllm:num_requests_running")
        rate = tokens / SECONDS
        print(f"{running:.0f} streams, {rate:.0f} tokens/s, API server {own / whole:.1%}")
        for stream in streams:
            stream.task.cancel()


async def scheduler(model: str, _: list[str]) -> None:
    """Measure a step's time outside the model and the sampler, when the compute threads idle."""
    directory = find_model(ModelConfig(name=model))
    replica = load_engine_core(directory, quantization="w4a8", seqs=STREAMS, blocks=4096)
    computing: list[float] = []

    def timed(work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **more: Any) -> Any:
            start = time.perf_counter()
            result = work(*arguments, **more)
            computing.append(time.perf_counter() - start)
            return timed(result) if callable(result) else result

        return run

    replica._runner.forward.launch = timed(replica._runner.forward.launch)
    replica._runner._sample = timed(replica._runner._sample)
    for waiting in (200, 2000):
        for number in range(len(replica.request_ids), STREAMS + waiting):
            replica.add_request(
                make_request(number, random_ids(8, number), max_tokens=200, seed=number, top_k=40)
            )
        while len(replica.scheduler.running) < STREAMS:
            list(replica.step())
        steps = []
        for _step in range(STEPS):
            computing.clear()
            start = time.perf_counter()
            list(replica.step())
            seconds = time.perf_counter() - start
            steps.append((seconds - sum(computing), seconds))
        own, whole = map(median, zip(*steps, strict=True))
        print(f"{waiting:,} waiting: {own * 1e3:.1f} ms of {whole * 1e3:.0f}, or {own / whole:.1%}")


SCENARIOS = {"api_server": api_server, "scheduler": scheduler}


if __name__ == "__main__":
    main(SCENARIOS, __doc__, "HuggingFaceTB/SmolLM2-360M-Instruct")
