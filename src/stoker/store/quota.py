"""Keeping a directory within its capacity, among writers that share nothing but the directory.

Each counts the files now and then, and between counts follows every writer's ledger: a small file
that only its owner writes, and in which it announces bytes before it adds them. Every doubt counts
as space in use.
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

from stoker.store.directory import ABANDONED_SECONDS, BUCKETS, Directory, File
from stoker.store.entry import PAGE

LEAST_CAPACITY = 4 << 20
CLAIMS = 64  # In a whole capacity.
MOST_CLAIM = 256 << 20
CLAIM_SECONDS = 60  # Well below ABANDONED_SECONDS, after which others take it for void.
COUNT_SECONDS = 3600
LEDGER_SECONDS = 86_400
CANDIDATES = 100_000

_FOLDERS = (BUCKETS + 8) * PAGE
_NAME_BYTES = 128  # What a file may add to its folder, which keeps it when the file goes.
_LEDGER = re.compile(r"[0-9a-f]{32}\.(json|part)")


class Ledger(msgspec.Struct):
    """Bytes, since the writer began."""

    claimed: int = 0  # It will have added no more before it says so here.
    added: int = 0
    doomed: int = 0  # Likewise, for removing.
    removed: int = 0


def cost(size: int) -> int:
    return size + _NAME_BYTES


def room_in(capacity: int) -> int:
    """For entries."""
    return max(0, capacity - _FOLDERS)


class Quota:
    def __init__(self, directory: Directory, capacity: int) -> None:
        self.used: int | None = None
        self._directory, self._room = directory, room_in(capacity)
        self._step = min(self._room // CLAIMS, MOST_CLAIM)
        self._folder = f"{directory.root}/writers"
        self._lock = threading.Lock()
        self._own, self._name = Ledger(), ""
        self._writing = 0
        self._claimed_at = self._counted_at = -float("inf")
        self._counted = 0
        self._ledgers: dict[str, Ledger] = {}
        self._origins: dict[str, tuple[int, int]] = {}  # What the count includes of each ledger.
        self._oldest: list[File] = []  # The oldest last.

    def prepare(self) -> None:
        with self._lock:
            self._count_if_due()

    def take(self, count: int) -> bool:
        """Room for a file that is about to be written. Follow it with `settle`."""
        if count > self._room // 2:
            return False
        with self._lock:
            wanted = self._own.added + self._writing + count
            if wanted > self._own.claimed or time.monotonic() > self._claimed_at + CLAIM_SECONDS:
                self._claimed_at = -float("inf")
                if not self._claim(count):
                    return False
                self._claimed_at = time.monotonic()
            self._writing += count
        return True

    def settle(self, count: int, added: int) -> None:
        with self._lock:
            self._writing -= count
            self._own.added += added
            if self.used is not None:
                self.used += added

    def close(self) -> None:
        with self._lock:
            if self._own.claimed:
                self._own.claimed = self._own.added + self._writing
                self._publish()

    def _claim(self, count: int) -> bool:
        fresh = self._count_if_due()
        self._own.claimed = self._own.added + self._writing + max(count, self._step)
        # First say it and then look, so that of two writers at least one sees the other.
        self._publish()
        self._read_ledgers()
        while (excess := self._usage(claims=True) - self._room) > 0:
            if not self._oldest and fresh:
                return False
            if not self._oldest:
                self._count()
                fresh = True
            elif self._evict(excess):
                self._read_ledgers()
        self.used = self._usage(claims=False)
        return True

    def _usage(self, *, claims: bool) -> int:
        total = self._counted
        for name, ledger in (self._ledgers | {self._name: self._own}).items():
            added, removed = self._origins.get(name, (0, 0))
            total += max(0, (ledger.claimed if claims else ledger.added) - added)
            total -= max(0, ledger.removed - removed)
        return total

    def _evict(self, count: int) -> bool:
        """True if some had gone already, and so another writer has made room."""
        doomed: list[File] = []
        while self._oldest and count > 0:
            doomed.append(self._oldest.pop())
            count -= doomed[-1].size
        self._own.doomed = self._own.removed + sum(file.size for file in doomed)
        self._publish()
        gone = False
        for file in doomed:
            now = self._directory.look(file.path)
            gone |= now is None
            if now == file and self._directory.remove(file.path):  # Or it was used since.
                self._own.removed += file.size
        self._own.doomed = self._own.removed
        self._publish()
        return gone

    def _count_if_due(self) -> bool:
        if due := time.monotonic() > self._counted_at + COUNT_SECONDS:
            self._count()
        return due

    def _count(self) -> None:
        # A ledger that others have deleted as stale would look to them like a vast new claim.
        if not (self._name and self._directory.look(f"{self._folder}/{self._name}")):
            self._own, self._name = Ledger(), f"{secrets.token_hex(16)}.json"
        self._ledgers = {}
        silent = self._read_ledgers()
        before = {n: e.claimed if n in silent else e.added for n, e in self._ledgers.items()}
        folders = (each.stat().st_blocks * 512 for each in self._directory.buckets())
        self._counted = sum(max(0, count - PAGE) for count in folders)
        oldest = heapq.nsmallest(CANDIDATES, self._files())
        self._oldest = oldest[::-1]
        self._read_ledgers()
        self._origins = {n: (before.get(n, 0), e.doomed) for n, e in self._ledgers.items()}
        self._origins[self._name] = self._own.added, self._own.removed
        self._counted_at, self.used = time.monotonic(), self._usage(claims=False)

    def _files(self) -> Iterator[File]:
        for file in self._directory.scan():
            if not (file.abandoned and self._discard(file.path)):
                self._counted += file.size
                if file.name:
                    yield file

    def _read_ledgers(self) -> set[str]:
        """Returns those whose claims have lapsed."""
        silent = set()
        for found in self._directory.listing(self._folder):
            file = self._directory.look(found.path) if _LEDGER.fullmatch(found.name) else None
            if file is None or found.name == self._name:
                continue
            age = time.time() - file.used
            if age > LEDGER_SECONDS:
                self._discard(file.path)
            elif found.name.endswith(".json"):
                with suppress(OSError, msgspec.MsgspecError):
                    self._ledgers[found.name] = _read(file.path)
            if age > ABANDONED_SECONDS:
                silent.add(found.name)
        return silent

    def _publish(self) -> None:
        self._directory.replace(f"{self._folder}/{self._name}", msgspec.json.encode(self._own))

    def _discard(self, path: str) -> bool:
        with suppress(OSError):  # The disk may be read-only.
            return self._directory.remove(path)
        return False


def _read(path: str) -> Ledger:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return msgspec.json.decode(os.read(descriptor, PAGE), type=Ledger)
    finally:
        os.close(descriptor)
