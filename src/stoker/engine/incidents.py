"""An API server's record of worker failures and recoveries, for /metrics and the status page."""

import time
from collections import Counter, deque

from msgspec import Struct

from stoker.engine.stats import Histogram
from stoker.ipc.control_messages import AttachReplica, RecoveryReport, WorkerLost

MAX_RECENT_INCIDENTS = 20


class Incident(Struct):
    """One failure of a worker."""

    time: float  # In seconds since the epoch.
    kind: str
    pid: int | None  # None: the worker had not come up.
    rank: int
    replicas: tuple[int, ...]
    num_resumed: int
    rejected_poison: bool
    recovery_seconds: float | None = None


class IncidentLog:
    """The recent worker failures, totals over all of them, and each replica's latest worker."""

    def __init__(self) -> None:
        self.recent: deque[Incident] = deque(maxlen=MAX_RECENT_INCIDENTS)
        self.restarts: Counter[str] = Counter()  # By kind of failure.
        self.num_resumed = 0
        self.num_poison_rejected = 0
        self.recovery_time = Histogram((0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300))
        self.latest_replica: AttachReplica | None = None  # It may have died since.
        self.replicas: dict[int, tuple[AttachReplica, float]] = {}  # With the time of attaching.
        self._failure_times: dict[int, float] = {}  # By the first replica of the worker group.

    def record_attached(self, attached: AttachReplica) -> None:
        """Record a replica's new worker, and how long the recovery took if it replaces one."""
        now = time.monotonic()
        self.latest_replica = attached
        self.replicas[attached.replica] = attached, now
        if (failure_time := self._failure_times.pop(attached.replica, None)) is not None:
            self.recovery_time.observe(now - failure_time)
            for incident in self.recent:
                if incident.recovery_seconds is None and attached.replica in incident.replicas:
                    incident.recovery_seconds = now - failure_time

    def record_lost(self, lost: WorkerLost, report: RecoveryReport) -> None:
        if lost.replicas[0] in self._failure_times:  # A replacement failed before it got requests.
            pid = None
            num_resumed = 0
        else:
            self._failure_times[lost.replicas[0]] = time.monotonic()
            pid = lost.pid
            num_resumed = report.num_resumed
        self.restarts[lost.kind] += 1
        self.num_resumed += num_resumed
        if report.rejected_poison:
            self.num_poison_rejected += 1
        self.recent.append(
            Incident(
                time.time(),
                lost.kind,
                pid,
                lost.rank,
                lost.replicas,
                num_resumed,
                report.rejected_poison,
            )
        )
