"""Faults of files and of the log. Each returns whether it hit work in flight.

None relies on permissions, which would not stop a test that runs as root.
"""

import asyncio
import os
import random
import resource
import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from chaos_run.target import Target

NUM_LINES_PER_SCRAPE = 100


def corrupt(path: Path, rng: random.Random) -> None:
    """Flip one bit."""
    with path.open("r+b") as file:
        content = bytearray(file.read())
        if content:
            content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
            file.seek(0)
            file.write(content)


def truncate(path: Path, rng: random.Random) -> None:
    os.truncate(path, int(path.stat().st_size * rng.random()))


def delete(path: Path, _: random.Random) -> None:
    path.unlink()


async def damage_store(damage: Callable[[Path, random.Random], None], target: Target) -> bool:
    """Damage half of the KV store's files, its ledgers and unfinished entries included."""
    paths = sorted(target.store_directory.glob("*/*/*"))
    for path in target.rng.sample(paths, len(paths) // 2):
        with suppress(FileNotFoundError):
            damage(path, target.rng)
    return bool(paths and target.load.in_flight)


async def make_store_unwritable(target: Target) -> bool:
    """Make every write of the KV store's process fail, as on a full disk."""
    store = await target.choose_process("stoker-store")
    is_hit = bool(target.load.in_flight)
    soft_limit, hard_limit = store.rlimit(resource.RLIMIT_FSIZE)
    store.rlimit(resource.RLIMIT_FSIZE, (0, hard_limit))
    await target.wait_for_requests()
    store.rlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
    return is_hit


async def block_incident_directory(target: Target) -> bool:
    """Put a file in place of the incident directory, and kill a worker."""
    server = target.server
    directory = server.incident_directory
    directory.parent.mkdir(exist_ok=True)
    while not directory.is_file():  # An earlier incident may still be on its way into it.
        shutil.rmtree(directory, ignore_errors=True)
        directory.touch()
    num_warnings = len(server.warnings)
    worker = target.choose_worker()
    target.signal(worker, signal.SIGKILL)
    report = await target.wait_for_recovery(worker)
    await server.wait_until(
        lambda: any("incident file" in each for each in server.warnings[num_warnings:]),
        "a warning about the incident file",
    )
    directory.unlink()
    return report.has_resumed_requests


async def stall_log(target: Target, *, overflows: bool) -> bool:
    """Stop reading standard error, and kill a worker. The requests in flight must still end."""
    worker = target.choose_worker()
    with target.server.stalled_log():
        await _log_long_lines(target, 20)  # These fill the pipe.
        target.signal(worker, signal.SIGKILL)
        await target.wait_for_requests()
        if overflows:
            await _overflow_log(target)
    return (await target.wait_for_recovery(worker)).has_resumed_requests


async def _overflow_log(target: Target) -> None:
    async def count_dropped_lines() -> float:
        return (await target.client.metrics())["stoker_log_lines_dropped_total"]

    before = await count_dropped_lines()
    while await count_dropped_lines() == before:
        await _log_long_lines(target, NUM_LINES_PER_SCRAPE)


async def _log_long_lines(target: Target, count: int) -> None:
    async def log_line() -> None:
        async with target.client.request("GET", "/" + "x" * 1000, status=404):
            pass

    await asyncio.gather(*(log_line() for _ in range(count)))
