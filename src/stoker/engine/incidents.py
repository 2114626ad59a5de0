"""An API server's record of worker failures and recoveries, for /metrics and the status page."""

import time
from collections import Counter, deque

from msgspec import Struct

from stoker.control import Attach, Judged, Lost
from stoker.engine.metrics import Histogram

MAX_RECENT_INCIDENTS = 20


class Incident(Struct):
    """One failure of a worker."""

    time: float  # In seconds since the epoch.
    kind: str
    pid: int | None  # None: the worker had not come up.
    rank: int
    replicas: tuple[int, ...]
    resumed: int
    convicted: bool
    recovery_seconds: float | None = None


class Incidents:
    """The recent worker failures, totals over all of them, and each replica's latest worker."""

    def __init__(self) -> None:
        self.recent: deque[Incident] = deque(maxlen=MAX_RECENT_INCIDENTS)
        self.restarts: Counter[str] = Counter()  # By kind of failure.
        self.resumed = 0
        self.convictions = 0
        self.recovery = Histogram((0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300))
        self.worker: Attach | None = None  # It may have died since.
        self.replicas: dict[int, tuple[Attach, float]] = {}  # With the time of attaching.
        self._failure_times: dict[int, float] = {}  # By the first replica of the worker group.

    def record_attached(self, attached: Attach) -> None:
        """Record a replica's new worker, and how long the recovery took if it replaces one."""
        now = time.monotonic()
        self.worker = attached
        self.replicas[attached.replica] = attached, now
        if (failure_time := self._failure_times.pop(attached.replica, None)) is not None:
            self.recovery.observe(now - failure_time)
            for incident in self.recent:
                if incident.recovery_seconds is None and attached.replica in incident.replicas:
                    incident.recovery_seconds = now - failure_time

    def record_lost(self, lost: Lost, report: Judged) -> None:
        if lost.replicas[0] in self._failure_times:  # A replacement failed before it got requests.
            pid = None
            num_resumed = 0
        else:
            self._failure_times[lost.replicas[0]] = time.monotonic()
            pid = lost.pid
            num_resumed = report.resumed
        self.restarts[lost.kind] += 1
        self.resumed += num_resumed
        if report.convicted:
            self.convictions += 1
        self.recent.append(
            Incident(
                time.time(), lost.kind, pid, lost.rank, lost.replicas, num_resumed, report.convicted
            )
        )
