"""The KV store's tier for one directory, with a circuit breaker for a disk that fails or stalls."""

import errno
import logging
import secrets
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from typing import TypeVar

from stoker.ipc.store_messages import OFFLINE, TierReport, TierState
from stoker.kv_store import entry
from stoker.kv_store.bounded_threads import BoundedThreads, completed_future
from stoker.kv_store.bulk_channel import Bytes
from stoker.kv_store.directory import StoreDirectory
from stoker.kv_store.quota import Quota, disk_cost

T = TypeVar("T")
log = logging.getLogger(__name__)

READ_THREADS = 16
WRITE_THREADS = 8
STALL_SECONDS = 3.0
MAX_CONSECUTIVE_ERRORS = 3
MIN_PROBE_INTERVAL_SECONDS = 1.0
MAX_PROBE_INTERVAL_SECONDS = 30.0
# A stuck probe is abandoned after this long, as only a new call can find a replaced mount.
STUCK_PROBE_SECONDS = 60.0
TOUCH_INTERVAL_SECONDS = 10.0  # An entry's time of last use is updated at most this often.
_MAX_RECENT_TOUCHES = 1 << 16
# A disk whose writes fail with one of these can still be read.
_READ_ONLY_ERRNOS = (
    errno.ENOSPC,
    errno.EDQUOT,
    errno.EROFS,
    errno.EACCES,
    errno.EPERM,
    errno.EFBIG,
)


class DiskTier:
    """A Tier that does its I/O on thread pools. Call `check_health` several times a second.

    A disk that stalls or keeps failing goes offline or read-only, and requests then miss at once.
    It is probed at growing intervals, and comes back once a probe succeeds.
    """

    def __init__(
        self,
        report: TierReport,
        capacity_bytes: int | None,
        direct_io: bool | None,
        max_queued_bytes: int,
    ) -> None:
        """`report.name` is the directory. If `direct_io` is None, only writes use direct I/O."""
        self.report = report
        report.state = "starting"
        report.capacity_bytes = capacity_bytes
        report.used_bytes = None
        self._capacity_bytes = capacity_bytes
        self._read_pool = BoundedThreads(READ_THREADS)
        self._write_pool = BoundedThreads(WRITE_THREADS, max_queued_bytes)
        self._probe_pool = BoundedThreads(1)
        self._reader = self._open_directory(self._read_pool, direct_io=direct_io is True)
        self._writer = self._open_directory(self._write_pool, direct_io=direct_io is not False)
        self._quota: Quota | None = None
        self._lock = threading.RLock()
        self._consecutive_errors = {self._read_pool: 0, self._write_pool: 0}
        self._state_changed_at = time.monotonic()
        self._probe_at = 0.0
        self._probe_interval_seconds = MIN_PROBE_INTERVAL_SECONDS
        # A probe is as large as the largest entry, since a nearly full disk would take a small one.
        self._probe_bytes = 0
        self._pending_writes: set[bytes] = set()
        self._pending_removals: dict[bytes, Future[bool]] = {}  # Of corrupt entries.
        self._next_touch_at: OrderedDict[bytes, float] = OrderedDict()

    @property
    def is_writing(self) -> bool:
        return self._write_pool.is_busy

    def has(self, key: bytes) -> Future[bool]:
        return self._submit_read(lambda: bool(self._reader.stat(self._reader.path_of(key))), False)

    def read(self, key: bytes, num_bytes: int) -> Future[Bytes | None]:
        return self._submit_read(partial(self._read, key, num_bytes), None)

    def write(self, key: bytes, payload: Bytes) -> None:
        with self._lock:
            if key in self._pending_writes:
                return
            self._probe_bytes = max(self._probe_bytes, len(payload))
            future = self._submit_write(partial(self._write, key, payload), False, len(payload))
            if future:
                self._pending_writes.add(key)
                future.add_done_callback(lambda _: self._pending_writes.discard(key))
            else:
                self.report.dropped_writes += 1

    def touch(self, key: bytes) -> Future[bool]:
        now = time.monotonic()
        with self._lock:
            if key in self._pending_writes or now < self._next_touch_at.get(key, 0):
                return completed_future(True)
            self._next_touch_at[key] = now + TOUCH_INTERVAL_SECONDS
            self._next_touch_at.move_to_end(key)
            if len(self._next_touch_at) > _MAX_RECENT_TOUCHES:
                self._next_touch_at.popitem(last=False)
        return self._submit_write(partial(self._writer.touch, key), True) or completed_future(True)

    def remove(self, key: bytes) -> None:
        self._submit_write(partial(self._writer.remove, self._writer.path_of(key)), False)

    def close(self) -> None:
        """Queue the release of this writer's unused claim on the capacity."""
        if self._quota:
            self._submit_write(self._quota.close, None)

    def check_health(self) -> None:
        """Take a stalled disk offline, start a probe if one is due, and update the report."""
        with self._lock:
            was_ok = self.report.state == "ok"
            pools = self._read_pool, self._write_pool, self._probe_pool
            if any(pool.stalled_seconds > STALL_SECONDS for pool in pools):
                self._set_state(OFFLINE, f"it has not answered for {STALL_SECONDS:g} s")
            if self._probe_pool.stalled_seconds > STUCK_PROBE_SECONDS:
                self._probe_pool.abandon_all()
            if not was_ok and not self._probe_pool.is_busy and time.monotonic() >= self._probe_at:
                self._probe_pool.submit(self._probe, None)
            self.report.used_bytes = self._quota.used_bytes if self._quota else None

    def _open_directory(self, pool: BoundedThreads, *, direct_io: bool) -> StoreDirectory:
        """Make a view of the directory that reports its progress to `pool`."""
        path = self.report.name
        return StoreDirectory(path, direct_io=direct_io, tick=pool.tick, check_permissions=True)

    def _submit_read(self, work: Callable[[], T], fallback: T) -> Future[T]:
        """Queue a read. Its result is `fallback` if the disk is offline, overloaded or fails."""
        future = None
        with self._lock:
            if self.report.state in ("ok", "read-only"):
                job = partial(self._run_job, self._read_pool, work, fallback)
                future = self._read_pool.submit(job, fallback)
        return future or completed_future(fallback)

    def _submit_write(
        self, work: Callable[[], T], fallback: T, num_bytes: int = 0
    ) -> Future[T] | None:
        """Queue a change, or return None if the disk cannot be written or the queue is full."""
        with self._lock:
            if self.report.state != "ok":
                return None
            job = partial(self._run_job, self._write_pool, work, fallback)
            return self._write_pool.submit(job, fallback, num_bytes)

    def _run_job(self, pool: BoundedThreads, work: Callable[[], T], fallback: T) -> T:
        """Run `work`, and count an OSError towards tripping the circuit breaker."""
        started_at = time.monotonic()
        try:
            result = work()
        except OSError as error:
            with self._lock:
                self.report.errors += 1
                if started_at > self._state_changed_at:  # An older call says nothing about now.
                    self._consecutive_errors[pool] += 1
                if self._consecutive_errors[pool] >= MAX_CONSECUTIVE_ERRORS:
                    self._trip(error, is_write=pool is self._write_pool)
            return fallback
        if result:  # A miss, or a write that was skipped, does not show that the disk works.
            self._consecutive_errors[pool] = 0
        return result

    def _read(self, key: bytes, num_bytes: int) -> Bytes | None:
        try:
            payload = _read_payload(self._reader, key, num_bytes)
        except entry.CorruptEntry as error:
            with self._lock:
                self.report.corrupt_entries += 1
                is_first = self.report.corrupt_entries == 1
            if is_first:
                text = "%s %s, and is recomputed. Further corrupt entries are only counted."
                log.warning(text, self._reader.path_of(key), error)
            self._queue_removal(key, num_bytes)
            return None
        if payload is not None:
            with self._lock:
                self.report.read_bytes += num_bytes
        return payload

    def _queue_removal(self, key: bytes, num_bytes: int) -> None:
        """Queue the removal of a corrupt entry, without removing a replacement that comes first."""
        with self._lock:
            if key in self._pending_writes or key in self._pending_removals:
                return
            future = self._submit_write(partial(self._remove_if_corrupt, key, num_bytes), False)
            if future:
                self._pending_removals[key] = future
                future.add_done_callback(lambda _: self._pending_removals.pop(key, None))

    def _remove_if_corrupt(self, key: bytes, num_bytes: int) -> bool:
        try:
            _read_payload(self._writer, key, num_bytes)
        except entry.CorruptEntry:
            return self._writer.remove(self._writer.path_of(key))
        return False

    def _write(self, key: bytes, payload: Bytes) -> bool:
        """Write an entry. Returns False if it is already there, or there is no room for it."""
        if removal := self._pending_removals.get(key):
            wait([removal], STALL_SECONDS)
        quota = self._quota
        file_bytes = entry.file_size(len(payload))
        with suppress(entry.CorruptEntry):  # It may be here already, though its load came too late.
            if self._writer.read(key, file_bytes) is not None and self._writer.touch(key):
                return False
        reserved_bytes = disk_cost(file_bytes)
        if quota and not quota.reserve(reserved_bytes):
            with self._lock:
                self.report.dropped_writes += 1
            return False
        added_bytes = 0
        try:
            self._writer.write(key, payload)
            added_bytes = reserved_bytes
        finally:
            if quota:
                quota.commit(reserved_bytes, added_bytes)
        with self._lock:
            self.report.written_bytes += len(payload)
        return True

    def _probe(self) -> None:
        """Write, read and remove a random entry, and set the tier's state from the outcome."""
        directory = self._open_directory(self._probe_pool, direct_io=self._writer.direct_io)
        key = secrets.token_bytes(32)
        is_write = True
        try:
            try:
                directory.write(key, bytes(self._probe_bytes))
                is_write = False
                directory.read(key, entry.file_size(self._probe_bytes))
            finally:
                with suppress(OSError):
                    directory.remove(directory.path_of(key))
        except entry.CorruptEntry:
            self._set_state(OFFLINE, "it does not give back what was written")
        except OSError as error:
            if error.errno == errno.EINVAL and directory.direct_io:
                level = logging.WARNING if self._reader.direct_io else logging.DEBUG
                log.log(level, "%s has no direct I/O, so the page cache is used.", self.report.name)
                self._reader.direct_io = False
                self._writer.direct_io = False
                self._probe()
            else:
                self._trip(error, is_write=is_write)
        else:
            self._set_state("ok", "")
        self._probe_at = time.monotonic() + self._probe_interval_seconds

    def _trip(self, error: OSError, *, is_write: bool) -> None:
        """Go read-only or offline, as the error suggests."""
        can_read = is_write and error.errno in _READ_ONLY_ERRNOS
        self._set_state("read-only" if can_read else OFFLINE, error.strerror or str(error))

    def _set_state(self, state: TierState, reason: str) -> None:
        """Change state, log it, and abandon the I/O that was queued in the old one."""
        with self._lock:
            previous = self.report.state
            if state == previous:
                return
            now = time.monotonic()
            if previous == "ok":
                self._schedule_first_probe(now)
            self.report.state = state
            self._state_changed_at = now
            self._consecutive_errors = dict.fromkeys(self._consecutive_errors, 0)
            self._next_touch_at.clear()
            self.report.dropped_writes += self._write_pool.abandon_all()
            path = self.report.name
            if state == OFFLINE:
                self._read_pool.abandon_all()
                log.warning("The KV store in %s is offline until it works: %s.", path, reason)
            elif state == "read-only":
                log.warning("The KV store in %s is read-only until it can write: %s.", path, reason)
            elif previous != "starting":
                log.info("The KV store in %s works again.", path)
            if state == "ok" and self._capacity_bytes:
                # A new Quota, since a thread that never returns may hold the last one's lock.
                self._quota = Quota(self._writer, self._capacity_bytes)
                self._submit_write(self._quota.prepare, None)

    def _schedule_first_probe(self, now: float) -> None:
        """Plan the first probe after a failure. A disk that fails again soon is tried later."""
        if now - self._state_changed_at < 2 * MAX_PROBE_INTERVAL_SECONDS:
            interval = min(2 * self._probe_interval_seconds, MAX_PROBE_INTERVAL_SECONDS)
        else:
            interval = MIN_PROBE_INTERVAL_SECONDS
        self._probe_interval_seconds = interval
        self._probe_at = now + interval / 2


def _read_payload(directory: StoreDirectory, key: bytes, num_bytes: int) -> Bytes | None:
    """Read a payload of `num_bytes`, or return None if it is missing. Raises CorruptEntry."""
    payload = directory.read(key, entry.file_size(num_bytes))
    if payload is not None and len(payload) != num_bytes:
        raise entry.CorruptEntry("has the wrong length")
    return payload
