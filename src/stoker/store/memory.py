"""The tier in host memory. It takes only what it holds."""

import threading
from collections import OrderedDict
from concurrent.futures import Future

from stoker.messages import TierReport
from stoker.store.line import Bytes
from stoker.store.tier import at_once

_OVERHEAD = 256  # Of an entry, in the interpreter.


class Memory:
    def __init__(self, capacity: int, report: TierReport) -> None:
        self.report, self._capacity = report, capacity
        report.capacity, report.used = capacity, 0
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()  # Least recently used first.
        self._used, self._lock = 0, threading.Lock()

    def has(self, name: bytes) -> Future[bool]:
        return at_once(name in self._entries)

    def read(self, name: bytes, size: int) -> Future[Bytes | None]:
        with self._lock:
            payload = self._entries.get(name)
            if payload is None or len(payload) != size:
                return at_once(None)
            self._entries.move_to_end(name)
            self.report.read_bytes += size
        return at_once(payload)

    def write(self, name: bytes, payload: Bytes) -> None:
        if len(payload) + _OVERHEAD > self._capacity:
            self.report.dropped += 1
            return
        own = bytes(payload)  # A view would keep its whole message alive.
        with self._lock:
            self._drop(name)
            while self._used + len(own) + _OVERHEAD > self._capacity:
                self._drop(next(iter(self._entries)))
            self._entries[name] = own
            self.report.used = self._used = self._used + len(own) + _OVERHEAD
            self.report.written_bytes += len(own)

    def touch(self, name: bytes) -> Future[bool]:
        with self._lock:
            if present := name in self._entries:
                self._entries.move_to_end(name)
        return at_once(present)

    def remove(self, name: bytes) -> None:
        with self._lock:
            self._drop(name)

    def _drop(self, name: bytes) -> None:
        if (payload := self._entries.pop(name, None)) is not None:
            self.report.used = self._used = self._used - len(payload) - _OVERHEAD
