"""The KV store's tiers: an LRU cache in host memory, in front of striped directories."""

import logging
import threading
from collections import OrderedDict
from concurrent.futures import Future
from typing import Protocol

from stoker.config import KVStoreConfig
from stoker.ipc.store_messages import StoreReport, TierReport
from stoker.kv_store.bounded_threads import completed_future
from stoker.kv_store.bulk_channel import Bytes
from stoker.kv_store.disk import DiskTier
from stoker.logs import format_bytes

log = logging.getLogger(__name__)

MAX_QUEUED_WRITE_BYTES = 256 << 20  # Over all directories.
_ENTRY_OVERHEAD_BYTES = 256  # What the interpreter adds to a payload in the memory tier.


class Tier(Protocol):
    """A place that holds payloads by key. No call blocks or raises, but a future may never end."""

    report: TierReport

    def has(self, key: bytes) -> Future[bool]: ...

    def read(self, key: bytes, num_bytes: int) -> Future[Bytes | None]:
        """Read a payload. The result is None if it is missing, corrupt or of another length."""

    def write(self, key: bytes, payload: Bytes) -> None:
        """Save a payload, or drop it if the tier cannot take it."""

    def touch(self, key: bytes) -> Future[bool]:
        """Mark an entry as just used. The result is False if it is missing and worth writing."""

    def remove(self, key: bytes) -> None: ...


class MemoryTier:
    """A Tier in host memory that evicts the least recently used. It allocates only as it fills."""

    def __init__(self, capacity_bytes: int, report: TierReport) -> None:
        self.report = report
        report.capacity_bytes = capacity_bytes
        report.used_bytes = 0
        self._capacity_bytes = capacity_bytes
        self._used_bytes = 0
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()  # Least recently used first.
        self._lock = threading.Lock()

    def has(self, key: bytes) -> Future[bool]:
        return completed_future(key in self._entries)

    def read(self, key: bytes, num_bytes: int) -> Future[Bytes | None]:
        with self._lock:
            payload = self._entries.get(key)
            if payload is None or len(payload) != num_bytes:
                return completed_future(None)
            self._entries.move_to_end(key)
            self.report.read_bytes += num_bytes
        return completed_future(payload)

    def write(self, key: bytes, payload: Bytes) -> None:
        needed_bytes = len(payload) + _ENTRY_OVERHEAD_BYTES
        if needed_bytes > self._capacity_bytes:
            self.report.dropped_writes += 1
            return
        copy = bytes(payload)  # A view would keep its whole message alive.
        with self._lock:
            self._evict(key)
            while self._used_bytes + needed_bytes > self._capacity_bytes:
                self._evict(next(iter(self._entries)))
            self._entries[key] = copy
            self._used_bytes += needed_bytes
            self.report.used_bytes = self._used_bytes
            self.report.written_bytes += len(copy)

    def touch(self, key: bytes) -> Future[bool]:
        with self._lock:
            is_present = key in self._entries
            if is_present:
                self._entries.move_to_end(key)
        return completed_future(is_present)

    def remove(self, key: bytes) -> None:
        with self._lock:
            self._evict(key)

    def _evict(self, key: bytes) -> None:
        if (payload := self._entries.pop(key, None)) is not None:
            self._used_bytes -= len(payload) + _ENTRY_OVERHEAD_BYTES
            self.report.used_bytes = self._used_bytes


class TieredStore:
    """All tiers behind the methods of one. Until `open` is called it has none, and always misses.

    An entry is written to the memory tier, and to the one directory that its key selects.
    """

    def __init__(self, report: StoreReport) -> None:
        self.report = report
        self.disks: list[DiskTier] = []
        self.memory_bytes = 0  # The memory tier's capacity.
        self._memory: MemoryTier | None = None

    def open(self, config: KVStoreConfig, available_bytes: int) -> None:
        """Create the tiers, with at most `available_bytes` of memory. Their counters carry on."""
        previous = {tier.name: tier for tier in self.report.tiers}
        memory_bytes = self.memory_bytes = min(config.memory_bytes, available_bytes)
        if memory_bytes < config.memory_bytes:
            text = "The KV store's memory is capped at %s of the %s asked: the plan leaves no more."
            log.warning(text, format_bytes(memory_bytes), format_bytes(config.memory_bytes))
        if memory_bytes:
            self._memory = MemoryTier(memory_bytes, previous.get("memory") or TierReport("memory"))
        paths = config.directories
        self.disks = [
            DiskTier(
                previous.get(path) or TierReport(path),
                config.capacity_bytes // len(paths) if config.capacity_bytes else None,
                config.direct_io,
                MAX_QUEUED_WRITE_BYTES // len(paths),
            )
            for path in paths
        ]
        self.report.tiers = [tier.report for tier in (self._memory, *self.disks) if tier]
        capacities = [
            f"{format_bytes(tier.capacity_bytes) if tier.capacity_bytes else 'any amount'} in "
            f"{tier.name}"
            for tier in self.report.tiers
        ]
        if capacities or not config.transfer:
            log.info("The KV store keeps %s.", ", ".join(capacities) or "nothing")

    def has(self, key: bytes) -> Future[bool]:
        found = completed_future(False)
        for tier in self._tiers_for(key):
            if found.result():
                break
            found = tier.has(key)
        return found

    def read(self, key: bytes, num_bytes: int) -> Future[Bytes | None]:
        """Read from the fastest tier that has the entry. A disk hit is copied into memory."""
        tiers = self._tiers_for(key)
        if not tiers:
            return completed_future(None)
        found = tiers[0].read(key, num_bytes)
        if len(tiers) > 1 and found.result() is None:
            memory, disk = tiers

            def promote(done: Future[Bytes | None]) -> None:
                if not done.cancelled() and (payload := done.result()) is not None:
                    memory.write(key, payload)

            found = disk.read(key, num_bytes)
            found.add_done_callback(promote)
        return found

    def write(self, key: bytes, payload: Bytes) -> None:
        for tier in self._tiers_for(key):
            tier.write(key, payload)

    def touch(self, key: bytes) -> Future[bool]:
        """Touch an entry in every tier. The result is that of the tier that keeps it longest."""
        touched = [tier.touch(key) for tier in self._tiers_for(key)]
        return touched[-1] if touched else completed_future(True)

    def remove(self, key: bytes) -> None:
        for tier in self._tiers_for(key):
            tier.remove(key)

    def _tiers_for(self, key: bytes) -> list[Tier]:
        """The tiers that may hold an entry, fastest first. Only the last one's futures can wait."""
        tiers: list[Tier] = [self._memory] if self._memory else []
        if disks := self.disks:
            tiers.append(disks[int.from_bytes(key[-4:]) % len(disks)])
        return tiers
