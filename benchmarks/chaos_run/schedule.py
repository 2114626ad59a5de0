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


FAULTS = [
    Fault("Worker: SIGKILL", partial(processes.signal_worker, SIGKILL), 75),
    Fault("Worker: SIGSTOP", partial(processes.signal_worker, SIGSTOP), 0.5),
    Fault("Worker: SIGSEGV", partial(processes.signal_worker, SIGSEGV), 2),
    Fault(
        "Worker: KV cache overwritten, then SIGSEGV",
        processes.overwrite_cache_and_crash,
        4,
        "KV cache",
    ),
    Fault(
        "Worker: the same, and its successor killed as it starts",
        partial(processes.kill_during_recovery, overwrites_cache=True),
        1,
        "KV cache",
    ),
    Fault(
        "Worker: SIGKILL, and its successor killed as it starts",
        partial(processes.kill_during_recovery, overwrites_cache=False),
        2,
    ),
    Fault("Weight holder: SIGKILL", processes.kill_holder, 0.2),
    # The server exits at the sixth failure of an API server that has not served for a minute.
    Fault("API server: SIGKILL", partial(processes.end_api_server, is_killed=True), 0.5, limit=4),
    Fault(
        "API server: SIGSTOP",
        partial(processes.end_api_server, is_killed=False),
        0,
        "several API servers",
        min_schedule=500,  # The supervisor waits for a minute.
    ),
    # The delay before the store's restart doubles each time.
    Fault("KV store: SIGKILL", partial(processes.signal_store, SIGKILL), 1, "store", limit=3),
    Fault("KV store: SIGSTOP", partial(processes.signal_store, SIGSTOP), 0, "store"),
    Fault(
        "Grammar helper: SIGKILL", partial(processes.signal_grammar_helper, SIGKILL), 15, "grammar"
    ),
    Fault(
        "Grammar helper: SIGSTOP", partial(processes.signal_grammar_helper, SIGSTOP), 1, "grammar"
    ),
    Fault("Fork server: SIGKILL", partial(processes.signal_fork_server, SIGKILL), 8, "grammar"),
    Fault("Fork server: SIGSTOP", partial(processes.signal_fork_server, SIGSTOP), 1, "grammar"),
    Fault("Image helper: SIGKILL", processes.kill_image_helper, 1, "image helper", limit=3),
    Fault("Any process: stopped for up to 0.2 s", processes.pause_process, 4),
    Fault("Store's files: corrupted", partial(storage.damage_store, storage.corrupt), 15, "store"),
    Fault("Store's files: truncated", partial(storage.damage_store, storage.truncate), 10, "store"),
    Fault("Store's files: deleted", partial(storage.damage_store, storage.delete), 10, "store"),
    Fault("Store's files: unwritable", storage.make_store_unwritable, 2, "store"),
    Fault(
        "Incident directory unwritable, and a worker killed", storage.block_incident_directory, 2
    ),
    Fault(
        "Standard error stalled, and a worker killed",
        partial(storage.stall_log, overflows=False),
        1,
    ),
    Fault(
        "The same, until lines are dropped",
        partial(storage.stall_log, overflows=True),
        0,
        min_schedule=200,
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
