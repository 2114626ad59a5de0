"""Threads for calls that may never return. Their number is bounded, and nobody waits for one."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

MOST_JOBS = 50_000
SPARE_WIDTHS = 4  # Threads that are given up are replaced, up to this many times the width.


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    otherwise: Any
    size: int
    future: Future[Any] = field(default_factory=Future)

    def finish(self, result: Any) -> None:
        with suppress(InvalidStateError):  # It was given up, or cancelled.
            self.future.set_result(result)


class Lanes:
    """Runs `width` jobs at once, and queues up to `room` bytes."""

    def __init__(self, width: int, room: int = 0) -> None:
        self._width, self._room = width, room
        self._changed = threading.Condition()
        self._queue: deque[_Job] = deque()
        self._running: set[_Job] = set()
        self._threads = self._idle = self._queued = 0
        self._moved = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._running)

    @property
    def silence(self) -> float:
        """Seconds for which there has been work, and no progress."""
        return time.monotonic() - self._moved if self.busy else 0

    def tick(self) -> None:
        self._moved = time.monotonic()

    def submit(self, work: Callable[[], T], otherwise: T, size: int = 0) -> Future[T] | None:
        """None if there is no room. A job that is given up yields `otherwise`."""
        with self._changed:
            full = size and self._queued and self._queued + size > self._room
            if full or len(self._queue) >= MOST_JOBS:
                return None
            if not self.busy:
                self.tick()
            self._queue.append(job := _Job(work, otherwise, size))
            self._queued += size
            able = self._idle + len(self._running)
            wanted = min(self._width, len(self._queue) + len(self._running))
            if able < wanted and self._threads < self._width * SPARE_WIDTHS:
                self._threads += 1
                self._idle += 1
                threading.Thread(target=self._run, daemon=True).start()
            self._changed.notify()
        return job.future

    def give_up(self) -> int:
        """On all that is queued or running. Returns how many of them had a size."""
        with self._changed:
            jobs = [*self._queue, *self._running]
            self._queue, self._running, self._queued = deque(), set(), 0
        for job in jobs:
            job.finish(job.otherwise)
        return sum(bool(job.size) for job in jobs)

    def _run(self) -> None:
        while True:
            self._serve()

    def _serve(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue and len(self._running) < self._width)
            job = self._queue.popleft()
            self._running.add(job)
            self._queued -= job.size
            self._idle -= 1
        result = job.otherwise if job.future.cancelled() else job.work()
        with self._changed:
            self._running.discard(job)
            self._idle += 1
            self.tick()
        job.finish(result)
