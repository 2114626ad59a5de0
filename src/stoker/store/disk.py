"""The tier in one directory. When it fails it is set aside, probed, and taken back."""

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

from stoker.messages import TierReport, TierState
from stoker.store import entry
from stoker.store.directory import Directory
from stoker.store.lanes import Lanes
from stoker.store.line import Bytes
from stoker.store.quota import Quota, cost
from stoker.store.tier import at_once

T = TypeVar("T")
log = logging.getLogger(__name__)

READERS, WRITERS = 16, 8
STALL_SECONDS = 3.0
ERRORS = 3  # In a row.
PROBE_SECONDS = 1.0
MOST_PROBE_SECONDS = 30.0
STUCK_PROBE_SECONDS = 60.0  # Only a new call could find that the mount was replaced.
TOUCH_SECONDS = 10.0  # How fine the order of use is.
_REMEMBERED = 1 << 16
_REFUSALS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.EPERM, errno.EFBIG)


class Disk:
    """Call `watch` several times a second."""

    def __init__(
        self, report: TierReport, capacity: int | None, direct: bool | None, room: int
    ) -> None:
        self.report, self._capacity = report, capacity
        report.state, report.capacity, report.used = "starting", capacity, None
        self._reads, self._writes, self._probes = Lanes(READERS), Lanes(WRITERS, room), Lanes(1)
        self._directory = partial(Directory, report.name, checked=True)
        self._reader = self._directory(direct=bool(direct), tick=self._reads.tick)
        self._writer = self._directory(direct=direct is not False, tick=self._writes.tick)
        self._quota: Quota | None = None
        self._lock = threading.RLock()
        self._errors = {self._reads: 0, self._writes: 0}
        self._probe_at, self._pause, self._changed_at = 0.0, PROBE_SECONDS, time.monotonic()
        self._probe_bytes = 0  # A nearly full disk takes a small probe, and no entry.
        self._unwritten: set[bytes] = set()
        self._removals: dict[bytes, Future[bool]] = {}  # Of corrupt entries.
        self._touched: OrderedDict[bytes, float] = OrderedDict()

    @property
    def writing(self) -> bool:
        return self._writes.busy

    def has(self, name: bytes) -> Future[bool]:
        return self._ask(lambda: bool(self._reader.look(self._reader.path_of(name))), False)

    def read(self, name: bytes, size: int) -> Future[Bytes | None]:
        return self._ask(partial(self._read, name, size), None)

    def write(self, name: bytes, payload: Bytes) -> None:
        with self._lock:
            if name in self._unwritten:
                return
            self._probe_bytes = max(self._probe_bytes, len(payload))
            if future := self._change(partial(self._write, name, payload), False, len(payload)):
                self._unwritten.add(name)
                future.add_done_callback(lambda _: self._unwritten.discard(name))
            else:
                self.report.dropped += 1

    def touch(self, name: bytes) -> Future[bool]:
        now = time.monotonic()
        with self._lock:
            if name in self._unwritten or now < self._touched.get(name, 0):
                return at_once(True)
            self._touched[name] = now + TOUCH_SECONDS
            self._touched.move_to_end(name)
            if len(self._touched) > _REMEMBERED:
                self._touched.popitem(last=False)
        return self._change(partial(self._writer.touch, name), True) or at_once(True)

    def remove(self, name: bytes) -> None:
        self._change(partial(self._writer.remove, self._writer.path_of(name)), False)

    def close(self) -> None:
        if self._quota:
            self._change(self._quota.close, None)

    def watch(self) -> None:
        with self._lock:
            state, probing = self.report.state, self._probes.silence
            if max(self._reads.silence, self._writes.silence, probing) > STALL_SECONDS:
                self._enter("set aside", f"it has not answered for {STALL_SECONDS:g} s")
            if probing > STUCK_PROBE_SECONDS:
                self._probes.give_up()
            if state != "ok" and not self._probes.busy and time.monotonic() >= self._probe_at:
                self._probes.submit(self._probe, None)
            self.report.used = self._quota.used if self._quota else None

    def _ask(self, work: Callable[[], T], otherwise: T) -> Future[T]:
        with self._lock:
            usable = self.report.state in ("ok", "read-only")
            guarded = partial(self._guard, self._reads, work, otherwise)
            return (usable and self._reads.submit(guarded, otherwise)) or at_once(otherwise)

    def _change(self, work: Callable[[], T], otherwise: T, size: int = 0) -> Future[T] | None:
        with self._lock:
            guarded = partial(self._guard, self._writes, work, otherwise)
            usable = self.report.state == "ok"
            return self._writes.submit(guarded, otherwise, size) if usable else None

    def _guard(self, lanes: Lanes, work: Callable[[], T], otherwise: T) -> T:
        began = time.monotonic()
        try:
            result = work()
        except OSError as error:
            with self._lock:
                self.report.errors += 1
                self._errors[lanes] += began > self._changed_at  # Or it is old news.
                if self._errors[lanes] >= ERRORS:
                    self._fail(error, writing=lanes is self._writes)
            return otherwise
        if result:  # A miss, or a write that was dropped, shows nothing.
            self._errors[lanes] = 0
        return result

    def _read(self, name: bytes, size: int) -> Bytes | None:
        try:
            payload = self._reader.read(name, entry.file_size(size))
            if payload is not None and len(payload) != size:
                raise entry.Corrupt("has the wrong length")
        except entry.Corrupt as error:
            with self._lock:
                self.report.corrupt += 1
                first = self.report.corrupt == 1
            if first:
                path = self._reader.path_of(name)
                log.warning("%s %s, and is computed again. Any more are only counted.", path, error)
            self._queue_removal(name, size)
            return None
        with self._lock:
            self.report.read_bytes += 0 if payload is None else size
        return payload

    def _queue_removal(self, name: bytes, size: int) -> None:
        """Of a corrupt entry. It must not take the replacement, which may be written meanwhile."""
        with self._lock:
            if name in self._unwritten or name in self._removals:
                return
            if future := self._change(partial(self._remove_if_corrupt, name, size), False):
                self._removals[name] = future
                future.add_done_callback(lambda _: self._removals.pop(name, None))

    def _remove_if_corrupt(self, name: bytes, size: int) -> bool:
        with suppress(entry.Corrupt):
            payload = self._writer.read(name, entry.file_size(size))
            if payload is None or len(payload) == size:
                return False
        return self._writer.remove(self._writer.path_of(name))

    def _write(self, name: bytes, payload: Bytes) -> bool:
        if removal := self._removals.get(name):
            wait([removal], STALL_SECONDS)
        directory, quota, added = self._writer, self._quota, 0
        size = entry.file_size(len(payload))
        with suppress(entry.Corrupt):  # It may be here already, though its load came too late.
            if directory.read(name, size) is not None and directory.touch(name):
                return False
        if quota and not quota.take(cost(size)):
            with self._lock:
                self.report.dropped += 1
            return False
        try:
            directory.write(name, payload)
            added = cost(size)
        finally:
            if quota:
                quota.settle(cost(size), added)
        with self._lock:
            self.report.written_bytes += len(payload)
        return True

    def _probe(self) -> None:
        directory = self._directory(direct=self._writer.direct, tick=self._probes.tick)
        name, writing = secrets.token_bytes(32), True
        try:
            try:
                directory.write(name, bytes(self._probe_bytes))
                writing = False
                directory.read(name, entry.file_size(self._probe_bytes))
            finally:
                with suppress(OSError):
                    directory.remove(directory.path_of(name))
        except entry.Corrupt:
            self._enter("set aside", "it does not give back what was written")
        except OSError as error:
            if error.errno == errno.EINVAL and directory.direct:
                level = logging.WARNING if self._reader.direct else logging.DEBUG
                log.log(level, "%s has no direct I/O, so the page cache is used.", self.report.name)
                self._reader.direct = self._writer.direct = False
                self._probe()
            else:
                self._fail(error, writing=writing)
        else:
            self._enter("ok", "")
        self._probe_at = time.monotonic() + self._pause

    def _fail(self, error: OSError, *, writing: bool) -> None:
        refused = writing and error.errno in _REFUSALS
        self._enter("read-only" if refused else "set aside", error.strerror or str(error))

    def _enter(self, state: TierState, reason: str) -> None:
        with self._lock:
            before, now, path = self.report.state, time.monotonic(), self.report.name
            if state == before:
                return
            if before == "ok":  # One that keeps failing soon after its return is tried less often.
                relapse = now - self._changed_at < 2 * MOST_PROBE_SECONDS
                self._pause = min(2 * self._pause, MOST_PROBE_SECONDS) if relapse else PROBE_SECONDS
                self._probe_at = now + self._pause / 2
            self.report.state, self._changed_at = state, now
            self._errors = dict.fromkeys(self._errors, 0)
            self._touched.clear()
            self.report.dropped += self._writes.give_up()
            if state == "set aside":
                self._reads.give_up()
                log.warning("The KV store in %s is set aside until it works: %s.", path, reason)
            elif state == "read-only":
                log.warning("The KV store in %s is only read until it can write: %s.", path, reason)
            elif before != "starting":
                log.info("The KV store in %s works again.", path)
            if state == "ok" and self._capacity:
                # A new one, since a thread that never returns may hold the last one's lock.
                self._quota = Quota(self._writer, self._capacity)
                self._change(self._quota.prepare, None)
