"""The kinds of fault, and a seeded schedule of them."""

import math
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from signal import SIGKILL, SIGSEGV, SIGSTOP
from typing import NamedTuple

from chaos_run import process_faults as processes
from chaos_run import storage_faults as storage
from chaos_run.target import Target


class Fault(NamedTuple):
    """A kind of fault. Those that take long to recover from have low odds."""

    name: str
    inject: Callable[[Target], Awaitable[bool]]
    odds: float
    needs: str | None = None  # The part of a configuration that it acts on.
    limit: float = math.inf  # For one server.
    min_schedule: int = 0  # A schedule with fewer faults leaves it out.


_worker = processes.signal_worker
_twice = processes.kill_during_recovery
_api_server = processes.end_api_server
_store = partial(processes.signal_service, "stoker-store")
_publisher = partial(processes.signal_service, "stoker-events")
_helper = processes.signal_grammar_helper
_fork_server = processes.signal_fork_server
_damage = storage.damage_store

# Odds of 0 mean once for each server.
FAULTS = [
    Fault("Worker: SIGKILL", partial(_worker, SIGKILL), 80),
    Fault("Worker: SIGSTOP", partial(_worker, SIGSTOP), 0.5),
    Fault("Worker: SIGSEGV", partial(_worker, SIGSEGV), 1),
    Fault("Worker: cache overwritten, SIGSEGV", processes.overwrite_cache_and_crash, 4, "KV cache"),
    Fault("The same, and the next killed", partial(_twice, overwrites_cache=True), 1, "KV cache"),
    Fault("Worker: SIGKILL, and the next killed", partial(_twice, overwrites_cache=False), 2),
    Fault("Weight holder: SIGKILL", processes.kill_holder, 0.15),
    # The server exits at the sixth failure in a row of an API server that served under a minute.
    Fault("API server: SIGKILL", partial(_api_server, is_killed=True), 0.4, limit=4),
    # The supervisor waits for a minute.
    Fault(
        "API server: SIGSTOP",
        partial(_api_server, is_killed=False),
        0,
        "two API servers",
        min_schedule=500,
    ),
    # The delay before each of these processes' restarts doubles.
    Fault("KV store: SIGKILL", partial(_store, SIGKILL), 1, "store", limit=3),
    Fault("KV store: SIGSTOP", partial(_store, SIGSTOP), 0, "store"),
    Fault("Event publisher: SIGKILL", partial(_publisher, SIGKILL), 1, "monitors", limit=3),
    Fault("Event publisher: SIGSTOP", partial(_publisher, SIGSTOP), 0, "monitors"),
    Fault("Grammar helper: SIGKILL", partial(_helper, SIGKILL), 25, "grammar"),
    Fault("Grammar helper: SIGSTOP", partial(_helper, SIGSTOP), 2, "grammar"),
    Fault("Fork server: SIGKILL", partial(_fork_server, SIGKILL), 12, "grammar"),
    Fault("Fork server: SIGSTOP", partial(_fork_server, SIGSTOP), 2, "grammar"),
    Fault("Image helper: SIGKILL", processes.kill_image_helper, 1, "image helper", limit=3),
    Fault("Any process: paused", partial(processes.pause, pauses_all=False), 4),
    Fault("Whole server: paused", partial(processes.pause, pauses_all=True), 5, "transfer"),
    Fault("Store's files: corrupted", partial(_damage, storage.corrupt), 15, "disk"),
    Fault("Store's files: truncated", partial(_damage, storage.truncate), 10, "disk"),
    Fault("Store's files: deleted", partial(_damage, storage.delete), 10, "disk"),
    Fault("Store's files: unwritable", storage.make_store_unwritable, 1.5, "disk"),
    Fault("Incident directory unwritable, worker killed", storage.block_incident_directory, 2),
    Fault("Log stalled, worker killed", partial(storage.stall_log, overflows=False), 1),
    Fault(
        "The same, until it drops lines",
        partial(storage.stall_log, overflows=True),
        0,
        min_schedule=500,
    ),
]


def make_schedule(parts: frozenset[str], count: int, rng: random.Random) -> list[Fault]:
    """Choose `count` faults for a server with these parts: one of each kind, and more by odds."""
    kinds = [
        fault
        for fault in FAULTS
        if (fault.needs is None or fault.needs in parts) and count >= fault.min_schedule
    ]
    counts = Counter(rng.sample(kinds, min(count, len(kinds))))
    for _ in range(count - len(kinds)):
        allowed = [fault for fault in kinds if counts[fault] < fault.limit]
        counts.update(rng.choices(allowed, [fault.odds for fault in allowed]))
    return rng.sample(list(counts.elements()), count)
