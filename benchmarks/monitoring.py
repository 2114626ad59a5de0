"""The CPU time that metrics cost the API server: for a token, for a scrape, and when idle."""

import argparse
import asyncio
import time

import psutil
from own_server import Server, serving

from stoker.engine.stats import EngineStats, RequestStats
from stoker.ipc.engine_messages import EngineCoreOutput, SchedulerStats

STEPS = 50_000
READS = 300
IDLE_SECONDS = 20
SETTLING_SECONDS = 11  # Until the last throughput line has been logged.


def counting_seconds(streams: int) -> float:
    """The CPU time to record one token's metrics, with this many requests running."""
    metrics = EngineStats()
    work = SchedulerStats(num_running_reqs=streams, num_scheduled_tokens=streams, step_seconds=0.02)
    output = EngineCoreOutput(request_id=0, new_token_id=1)
    traces = [
        RequestStats(num_prompt_tokens=100, max_tokens=STEPS, arrival_time=1, queued_time=1)
        for _ in range(streams)
    ]
    start = time.process_time()
    for _ in range(STEPS):
        metrics.record_step(work, traces.__getitem__)
        for trace in traces:
            metrics.record_output(trace, output.new_token_id, output, metrics.last_step_time)
    return (time.process_time() - start) / (STEPS * streams)


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def reading_seconds(server: Server, path: str) -> float:
    """The server's CPU time for one GET of this path."""
    start = cpu_seconds(server.processes)
    for _ in range(READS):
        async with server.session.get(path, raise_for_status=True) as response:
            await response.read()
    return (cpu_seconds(server.processes) - start) / READS


async def main(model: str) -> None:
    for streams in (1, 16):
        print(
            f"Counting a token of one stream in {streams}: {counting_seconds(streams) * 1e6:.2f} µs"
        )
    async with serving(model) as server:
        async with server.session.post("/v1/completions", json={"prompt": "A"}) as response:
            response.raise_for_status()
        await asyncio.sleep(SETTLING_SECONDS)
        logged = len(server.log)
        start = cpu_seconds(server.processes)
        await asyncio.sleep(IDLE_SECONDS)
        core_fraction = (cpu_seconds(server.processes) - start) / IDLE_SECONDS
        print(f"Idle: {core_fraction:.2%} of a core, {len(server.log) - logged} bytes logged")
        for path in ("/metrics", "/status"):
            print(f"GET {path}: {await reading_seconds(server, path) * 1e3:.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    asyncio.run(main(parser.parse_args().model))
