"""Sends a benchmark's requests at their arrival times, under a limit on concurrency."""

import asyncio
import math
import resource
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from stoker.bench.client import ApiClient
from stoker.bench.config import LoadConfig
from stoker.bench.request import RequestResult, SampleRequest, send_request


class LoadResult(NamedTuple):
    """The result of each request, and how long all of them took."""

    results: list[RequestResult]  # In the order of the requests.
    duration_seconds: float


def arrival_times(load: LoadConfig, count: int) -> list[float]:
    """Return the time at which each request is due, in seconds from the start of the run."""
    if load.ramp_up:
        spread = np.linspace if load.ramp_up.strategy == "linear" else np.geomspace
        intervals = 1 / spread(load.ramp_up.start_rps, load.ramp_up.end_rps, count)
    elif math.isinf(load.request_rate):
        return [0.0] * count
    else:
        intervals = np.full(count, 1 / load.request_rate)
    if math.isfinite(load.burstiness):
        # The legacy generator gives a seed the arrivals that it has in vLLM.
        intervals = np.random.RandomState(load.seed).gamma(
            load.burstiness, intervals / load.burstiness
        )
    times = np.cumsum(intervals)
    if not load.ramp_up and times[-1] > 0:
        # Without this the mean rate, and so the throughput, would vary with the seed.
        times = times / times[-1] * (count / load.request_rate)
    return [float(due) for due in times]


async def run_load(
    client: ApiClient,
    requests: Sequence[SampleRequest],
    extra_body: Mapping[str, Any],
    load: LoadConfig,
    *,
    id_prefix: str = "",
    on_result: Callable[[RequestResult], None] = lambda result: None,
) -> LoadResult:
    """Send the requests and wait for all of them. `on_result` is called as each one ends."""
    max_concurrency = load.max_concurrency or len(requests)
    _raise_open_file_limit(max_concurrency)
    slots = asyncio.Semaphore(max_concurrency)

    async def send(index: int) -> RequestResult:
        request_id = f"{id_prefix}{index}" if id_prefix else None
        arrived = time.perf_counter()
        async with slots:
            result = await send_request(client, requests[index], extra_body, request_id)
        result.queue_time = result.start_time - arrived
        on_result(result)
        return result

    schedule = arrival_times(load, len(requests))
    tasks = []
    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for index, due in enumerate(schedule):
            await asyncio.sleep(max(0, start + due - time.perf_counter()))
            tasks.append(group.create_task(send(index)))
    return LoadResult([task.result() for task in tasks], time.perf_counter() - start)


def _raise_open_file_limit(count: int) -> None:
    """Raise the limit on open files, since the usual 1,024 is about what the default run needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 256 if hard == resource.RLIM_INFINITY else min(count + 256, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
