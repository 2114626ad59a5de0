"""Keeps a directory within its capacity, among writers that share nothing but the directory.

Each writer scans the files now and then. Between scans it follows every writer's ledger: a small
file that only its owner writes, and in which it claims bytes before it adds them. Wherever the
usage is uncertain, the larger figure is taken.
"""

import heapq
import os
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from stoker.kv_store.directory import ABANDONED_SECONDS, NUM_BUCKETS, StoreDirectory, StoreFile
from stoker.kv_store.entry import PAGE_BYTES

MIN_CAPACITY_BYTES = 4 << 20
CLAIMS_PER_CAPACITY = 64  # A writer claims this fraction of the capacity at a time.
MAX_CLAIM_BYTES = 256 << 20
CLAIM_RENEWAL_SECONDS = 60  # Well below ABANDONED_SECONDS, after which others ignore the claim.
SCAN_INTERVAL_SECONDS = 3600
LEDGER_EXPIRY_SECONDS = 86_400
MAX_EVICTION_CANDIDATES = 100_000

_DIRECTORY_BYTES = (NUM_BUCKETS + 8) * PAGE_BYTES  # What the empty directories take.
_NAME_BYTES = 128  # What a file may add to its directory, which keeps it when the file goes.
_LEDGER_NAME = re.compile(r"[0-9a-f]{32}\.(json|part)")


class Ledger(msgspec.Struct):
    """One writer's running totals, in bytes. The encoded names are part of the stored format."""

    claimed: int = 0  # An upper bound on `added`, published before the writes.
    added: int = 0
    # An upper bound on `removed`, published before the removals.
    reserved_for_eviction: int = msgspec.field(default=0, name="doomed")
    removed: int = 0


def disk_cost(file_bytes: int) -> int:
    """The bytes that a file of this size counts against the capacity."""
    return file_bytes + _NAME_BYTES


def usable_bytes(capacity_bytes: int) -> int:
    """The part of a capacity that is left for entries, after the directories themselves."""
    return max(0, capacity_bytes - _DIRECTORY_BYTES)


class Quota:
    """One writer's accounting for a directory. It evicts the least recently used to make room."""

    def __init__(self, directory: StoreDirectory, capacity_bytes: int) -> None:
        self.used_bytes: int | None = None  # None until the first scan.
        self._directory = directory
        self._usable_bytes = usable_bytes(capacity_bytes)
        self._claim_bytes = min(self._usable_bytes // CLAIMS_PER_CAPACITY, MAX_CLAIM_BYTES)
        self._ledger_directory = f"{directory.root}/writers"
        self._lock = threading.Lock()
        self._own = Ledger()
        self._own_name = ""
        self._reserved_bytes = 0  # For the writes in progress.
        self._claimed_at = -float("inf")
        self._scanned_at = -float("inf")
        self._scanned_bytes = 0
        self._ledgers: dict[str, Ledger] = {}  # The other writers', by file name.
        # For each ledger, the bytes added and removed that the last scan already includes.
        self._baselines: dict[str, tuple[int, int]] = {}
        self._eviction_candidates: list[StoreFile] = []  # The least recently used last.

    def prepare(self) -> None:
        """Scan the directory now, so that the first write need not."""
        with self._lock:
            self._scan_if_due()

    def reserve(self, num_bytes: int) -> bool:
        """Make room for a file that is about to be written. If this succeeds, call `commit`."""
        if num_bytes > self._usable_bytes // 2:
            return False
        with self._lock:
            needed = self._own.added + self._reserved_bytes + num_bytes
            is_stale = time.monotonic() > self._claimed_at + CLAIM_RENEWAL_SECONDS
            if needed > self._own.claimed or is_stale:
                self._claimed_at = -float("inf")
                if not self._claim(num_bytes):
                    return False
                self._claimed_at = time.monotonic()
            self._reserved_bytes += num_bytes
        return True

    def commit(self, reserved_bytes: int, added_bytes: int) -> None:
        """End a reservation. `added_bytes` is 0 if the write failed."""
        with self._lock:
            self._reserved_bytes -= reserved_bytes
            self._own.added += added_bytes
            if self.used_bytes is not None:
                self.used_bytes += added_bytes

    def close(self) -> None:
        """Give the unused part of the claim back to the other writers."""
        with self._lock:
            if self._own.claimed:
                self._own.claimed = self._own.added + self._reserved_bytes
                self._publish()

    def _claim(self, num_bytes: int) -> bool:
        """Claim at least `num_bytes`, and evict until all claims fit. False if they cannot."""
        has_scanned = self._scan_if_due()
        extra_bytes = max(num_bytes, self._claim_bytes)
        self._own.claimed = self._own.added + self._reserved_bytes + extra_bytes
        # Publish before reading, so that of two writers at least one sees the other's claim.
        self._publish()
        self._read_ledgers()
        while (excess := self._estimate_usage(with_claims=True) - self._usable_bytes) > 0:
            if not self._eviction_candidates:
                if has_scanned:
                    return False
                self._scan()
                has_scanned = True
            elif self._evict(excess):
                self._read_ledgers()
        self.used_bytes = self._estimate_usage(with_claims=False)
        return True

    def _estimate_usage(self, *, with_claims: bool) -> int:
        """The last scan's total, plus the changes that the ledgers show since then."""
        total = self._scanned_bytes
        for name, ledger in (self._ledgers | {self._own_name: self._own}).items():
            added, removed = self._baselines.get(name, (0, 0))
            total += max(0, (ledger.claimed if with_claims else ledger.added) - added)
            total -= max(0, ledger.removed - removed)
        return total

    def _evict(self, num_bytes: int) -> bool:
        """Remove `num_bytes` of the least recently used entries.

        Returns True if some were already gone, which means that another writer has made room.
        """
        victims: list[StoreFile] = []
        victim_bytes = 0
        while self._eviction_candidates and victim_bytes < num_bytes:
            victims.append(self._eviction_candidates.pop())
            victim_bytes += victims[-1].size
        self._own.reserved_for_eviction = self._own.removed + victim_bytes
        self._publish()
        was_any_gone = False
        for file in victims:
            current = self._directory.stat(file.path)
            if current is None:
                was_any_gone = True
            # A file that differs has been used since the scan, and stays.
            elif current == file and self._directory.remove(file.path):
                self._own.removed += file.size
        self._own.reserved_for_eviction = self._own.removed
        self._publish()
        return was_any_gone

    def _scan_if_due(self) -> bool:
        """Scan if the last scan is too old, and return whether it was."""
        is_due = time.monotonic() > self._scanned_at + SCAN_INTERVAL_SECONDS
        if is_due:
            self._scan()
        return is_due

    def _scan(self) -> None:
        """Add up the files, choose eviction candidates, and note each ledger's baseline.

        Additions are read before the scan and removals after it, so a race can only overcount.
        """
        # A ledger that others have deleted as stale would look to them like a vast new claim.
        if not (self._own_name and self._directory.stat(self._own_path)):
            self._own = Ledger()
            self._own_name = f"{secrets.token_hex(16)}.json"
        self._ledgers = {}
        lapsed = self._read_ledgers()
        added_before = {
            name: ledger.claimed if name in lapsed else ledger.added
            for name, ledger in self._ledgers.items()
        }
        bucket_sizes = (each.stat().st_blocks * 512 for each in self._directory.list_buckets())
        self._scanned_bytes = sum(max(0, size - PAGE_BYTES) for size in bucket_sizes)
        oldest = heapq.nsmallest(MAX_EVICTION_CANDIDATES, self._scan_entries())
        self._eviction_candidates = oldest[::-1]
        self._read_ledgers()
        self._baselines = {
            name: (added_before.get(name, 0), ledger.reserved_for_eviction)
            for name, ledger in self._ledgers.items()
        }
        self._baselines[self._own_name] = self._own.added, self._own.removed
        self._scanned_at = time.monotonic()
        self.used_bytes = self._estimate_usage(with_claims=False)

    def _scan_entries(self) -> Iterator[StoreFile]:
        """Yield every entry. Also remove abandoned files, and count the rest as scanned."""
        for file in self._directory.scan():
            if file.is_abandoned and self._try_remove(file.path):
                continue
            self._scanned_bytes += file.size
            if file.key:
                yield file

    def _read_ledgers(self) -> set[str]:
        """Read the other writers' ledgers, and return the names of those whose claims lapsed."""
        lapsed = set()
        for found in self._directory.list_directory(self._ledger_directory):
            file = self._directory.stat(found.path) if _LEDGER_NAME.fullmatch(found.name) else None
            if file is None or found.name == self._own_name:
                continue
            age_seconds = time.time() - file.last_used
            if age_seconds > LEDGER_EXPIRY_SECONDS:
                self._try_remove(file.path)
            elif found.name.endswith(".json"):
                with suppress(OSError, msgspec.MsgspecError):
                    self._ledgers[found.name] = _read_ledger(file.path)
            if age_seconds > ABANDONED_SECONDS:
                lapsed.add(found.name)
        return lapsed

    @property
    def _own_path(self) -> str:
        return f"{self._ledger_directory}/{self._own_name}"

    def _publish(self) -> None:
        self._directory.write_atomically(self._own_path, msgspec.json.encode(self._own))

    def _try_remove(self, path: str) -> bool:
        with suppress(OSError):  # The disk may be read-only.
            return self._directory.remove(path)
        return False


def _read_ledger(path: str) -> Ledger:
    fd = os.open(path, os.O_RDONLY)
    try:
        return msgspec.json.decode(os.read(fd, PAGE_BYTES), type=Ledger)
    finally:
        os.close(fd)
