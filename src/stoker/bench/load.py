"""Sending prompts on a schedule."""

import asyncio
import math
import resource
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from stoker.bench.client import Client
from stoker.bench.options import Load
from stoker.bench.reply import Prompt, Reply


class Run(NamedTuple):
    replies: list[Reply]  # In the order of the prompts.
    seconds: float


def arrival_times(load: Load, count: int) -> list[float]:
    """Seconds from the start of the run at which each request is due."""
    if load.ramp:
        spread = np.linspace if load.ramp.strategy == "linear" else np.geomspace
        gaps = 1 / spread(load.ramp.start, load.ramp.end, count)
    elif math.isinf(load.rate):
        return [0.0] * count
    else:
        gaps = np.full(count, 1 / load.rate)
    if math.isfinite(load.burstiness):
        # The legacy generator gives a seed the arrivals that it has in vLLM.
        gaps = np.random.RandomState(load.seed).gamma(load.burstiness, gaps / load.burstiness)
    times = np.cumsum(gaps)
    if not load.ramp and times[-1] > 0:
        # Without this the mean rate, and so the throughput, would vary with the seed.
        times = times / times[-1] * (count / load.rate)
    return [float(due) for due in times]


async def run_load(
    client: Client,
    prompts: Sequence[Prompt],
    fields: Mapping[str, Any],
    load: Load,
    *,
    id_prefix: str = "",
    on_reply: Callable[[Reply], None] = lambda reply: None,
) -> Run:
    at_once = load.concurrency or len(prompts)
    _allow_connections(at_once)
    slots = asyncio.Semaphore(at_once)

    async def send(index: int) -> Reply:
        arrived = time.perf_counter()
        async with slots:
            reply = await client.send(prompts[index], fields, id_prefix and f"{id_prefix}{index}")
        reply.queue_time = reply.sent - arrived
        on_reply(reply)
        return reply

    schedule = arrival_times(load, len(prompts))
    tasks = []
    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for index, due in enumerate(schedule):
            await asyncio.sleep(max(0, start + due - time.perf_counter()))
            tasks.append(group.create_task(send(index)))
    return Run([task.result() for task in tasks], time.perf_counter() - start)


def _allow_connections(count: int) -> None:
    """The usual limit of 1,024 open files is about what the default run needs."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + 256 if hard == resource.RLIM_INFINITY else min(count + 256, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
