"""The workers' comings and goings, as the front hears of them."""

import time
from collections import Counter, deque

from msgspec import Struct

from stoker.control import Attach, Judged, Lost
from stoker.engine.metrics import Histogram

KEPT = 20


class Incident(Struct):
    time: float  # Since the epoch.
    kind: str
    pid: int | None  # None: the worker had not come up.
    rank: int
    replicas: tuple[int, ...]
    resumed: int
    convicted: bool
    recovery_seconds: float | None = None


class Incidents:
    def __init__(self) -> None:
        self.recent: deque[Incident] = deque(maxlen=KEPT)
        self.restarts: Counter[str] = Counter()
        self.resumed = self.convictions = 0
        self.recovery = Histogram((0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300))
        self.worker: Attach | None = None  # The latest, which may have gone.
        self.replicas: dict[int, tuple[Attach, float]] = {}  # The latest of each, and since when.
        self._lost_at: dict[int, float] = {}  # By the first replica of those that fail together.

    def attached(self, worker: Attach) -> None:
        self.worker, now = worker, time.monotonic()
        self.replicas[worker.replica] = worker, now
        if (lost_at := self._lost_at.pop(worker.replica, None)) is not None:
            self.recovery.observe(now - lost_at)
            for incident in self.recent:
                if incident.recovery_seconds is None and worker.replica in incident.replicas:
                    incident.recovery_seconds = now - lost_at

    def lost(self, lost: Lost, judged: Judged) -> None:
        pid, resumed = None, 0
        # Otherwise its replacement failed too, and had no requests.
        if lost.replicas[0] not in self._lost_at:
            self._lost_at[lost.replicas[0]] = time.monotonic()
            pid, resumed = lost.pid, judged.resumed
        self.restarts[lost.kind] += 1
        self.resumed += resumed
        self.convictions += judged.convicted
        self.recent.append(
            Incident(
                time.time(), lost.kind, pid, lost.rank, lost.replicas, resumed, judged.convicted
            )
        )
