"""The worker's comings and goings, as the front hears of them."""

import time
from collections import Counter, deque

from msgspec import Struct

from stoker.engine.metrics import Histogram
from stoker.messages import Attach, Judged, Lost

KEPT = 20


class Incident(Struct):
    time: float  # Since the epoch.
    kind: str
    pid: int | None  # None: the worker had not come up.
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
        self.attached_at = 0.0
        self._lost_at: float | None = None

    def attached(self, worker: Attach) -> None:
        self.worker, self.attached_at = worker, time.monotonic()
        if self._lost_at is not None:
            seconds, self._lost_at = self.attached_at - self._lost_at, None
            self.recovery.observe(seconds)
            for incident in self.recent:
                if incident.recovery_seconds is None:
                    incident.recovery_seconds = seconds

    def lost(self, lost: Lost, judged: Judged) -> None:
        pid, resumed = None, 0
        if self._lost_at is None:  # Otherwise its replacement failed too, and had no requests.
            self._lost_at = time.monotonic()
            pid, resumed = self.worker.pid if self.worker else None, judged.resumed
        self.restarts[lost.kind] += 1
        self.resumed += resumed
        self.convictions += judged.convicted
        self.recent.append(Incident(time.time(), lost.kind, pid, resumed, judged.convicted))
