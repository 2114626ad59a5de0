"""A thread pool for file system calls, which may never return and cannot be cancelled."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")

MAX_QUEUED_JOBS = 50_000
# Threads that are stuck in abandoned jobs are replaced, up to this many times the concurrency.
MAX_THREADS_FACTOR = 4


def completed_future(result: T) -> Future[T]:
    future = Future[T]()
    future.set_result(result)
    return future


@dataclass(eq=False)
class _Job:
    """A queued or running call, and the result that it gives if it is abandoned."""

    work: Callable[[], Any]
    fallback: Any
    num_bytes: int
    future: Future[Any] = field(default_factory=Future)

    def finish(self, result: Any) -> None:
        with suppress(InvalidStateError):  # It was abandoned or cancelled.
            self.future.set_result(result)


class BoundedThreads:
    """Runs up to `concurrency` jobs at once on daemon threads, which are never joined.

    Unlike ThreadPoolExecutor, it can abandon jobs that are stuck, and go on with new threads.
    """

    def __init__(self, concurrency: int, max_queued_bytes: int = 0) -> None:
        self._concurrency = concurrency
        self._max_queued_bytes = max_queued_bytes
        self._changed = threading.Condition()
        self._queue: deque[_Job] = deque()
        self._running: set[_Job] = set()
        self._num_threads = 0
        self._num_idle = 0
        self._queued_bytes = 0
        self._last_progress = 0.0

    @property
    def is_busy(self) -> bool:
        return bool(self._queue or self._running)

    @property
    def stalled_seconds(self) -> float:
        """How long there has been work but no progress."""
        return time.monotonic() - self._last_progress if self.is_busy else 0

    def tick(self) -> None:
        """Record progress, so that a long job is not taken for a stall."""
        self._last_progress = time.monotonic()

    def submit(self, work: Callable[[], T], fallback: T, num_bytes: int = 0) -> Future[T] | None:
        """Queue a job that holds `num_bytes`, or return None if the queue is full.

        The future's result is `fallback` if the job is abandoned.
        """
        with self._changed:
            is_over_limit = self._queued_bytes + num_bytes > self._max_queued_bytes
            # A job with no bytes always fits, and so does the first job with any.
            if num_bytes and self._queued_bytes and is_over_limit:
                return None
            if len(self._queue) >= MAX_QUEUED_JOBS:
                return None
            if not self.is_busy:
                self.tick()
            job = _Job(work, fallback, num_bytes)
            self._queue.append(job)
            self._queued_bytes += num_bytes
            usable = self._num_idle + len(self._running)
            wanted = min(self._concurrency, len(self._queue) + len(self._running))
            if usable < wanted and self._num_threads < self._concurrency * MAX_THREADS_FACTOR:
                self._num_threads += 1
                self._num_idle += 1
                threading.Thread(target=self._run, daemon=True).start()
            self._changed.notify()
        return job.future

    def abandon_all(self) -> int:
        """Give every queued or running job its fallback. Returns how many of them held bytes."""
        with self._changed:
            jobs = [*self._queue, *self._running]
            self._queue.clear()
            self._running.clear()
            self._queued_bytes = 0
        for job in jobs:
            job.finish(job.fallback)
        return sum(1 for job in jobs if job.num_bytes)

    def _run(self) -> None:
        while True:
            self._run_next_job()  # In its own frame, so that an idle thread holds no payload.

    def _run_next_job(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue and len(self._running) < self._concurrency)
            job = self._queue.popleft()
            self._running.add(job)
            self._queued_bytes -= job.num_bytes
            self._num_idle -= 1
        result = job.fallback if job.future.cancelled() else job.work()
        with self._changed:
            self._running.discard(job)
            self._num_idle += 1
            self.tick()
        job.finish(result)
