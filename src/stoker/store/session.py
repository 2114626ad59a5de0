"""Serving one rank. None of these threads touches storage, so all of them can be ended."""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Full, Queue
from typing import TypeVar

from stoker.channel import Closed
from stoker.store.line import Bytes, Line
from stoker.store.lookup import blocks_for, longest_hit
from stoker.store.protocol import (
    Cancel,
    Done,
    Fetch,
    Forget,
    Found,
    Lacking,
    Put,
    ToStore,
    Units,
    Used,
    batch_units,
)
from stoker.store.tiers import Tiers

T = TypeVar("T")

LOADS = 4  # At once, which bounds the memory that they take. Look-ups are not limited.
BATCHES_AHEAD = 3
GLANCE_SECONDS = 0.1
_UPKEEP = 256  # Messages.


class _Unwanted(Exception):
    pass


class Session:
    def __init__(self, connection: socket.socket, tiers: Tiers) -> None:
        self.open = True
        self._line, self._tiers = Line[ToStore](connection, ToStore), tiers
        self._wanted: set[int] = set()
        self._turns = threading.Semaphore(LOADS)
        self._used: Queue[Used | None] = Queue(_UPKEEP)
        _start(self._listen)
        _start(self._keep_up)

    def _listen(self) -> None:
        try:
            while True:
                self._take(*self._line.receive())
        finally:
            self.open = False
            self._wanted.clear()
            self._line.hang_up()
            with suppress(Full):
                self._used.put_nowait(None)

    def _take(self, message: ToStore, payload: memoryview) -> None:
        tiers = self._tiers
        match message:
            case Put(shelf, keys, unsent):
                tiers.report.unsent += unsent
                for row, key in enumerate(keys):
                    tiers.write(shelf.name(key), payload[row * shelf.size :][: shelf.size])
            case Fetch(ticket):
                self._wanted.add(ticket)
                _start(partial(self._fetch, message))
            case Cancel(ticket, late):
                self._wanted.discard(ticket)
                tiers.report.late += late
            case Used():
                with suppress(Full):
                    self._used.put_nowait(message)
            case Forget(shelves, keys):
                for name in (shelf.name(key) for shelf in shelves for key in keys):
                    tiers.remove(name)

    def _fetch(self, fetch: Fetch) -> None:
        ticket, began, report = fetch.ticket, time.monotonic(), self._tiers.report
        wanted = partial(self._wanted.__contains__, ticket)
        end, shared = longest_hit(fetch, lambda name: _await(self._tiers.has(name), wanted))
        report.lookups.observe(time.monotonic() - began)
        units = sum(len(blocks_for(need, end)) for need in fetch.needs)
        self._line.send(Found(ticket, end, shared, units))
        if units:
            while not self._turns.acquire(timeout=GLANCE_SECONDS):
                _check(wanted)
            try:
                self._load(fetch, end, wanted)
            finally:
                self._turns.release()
            report.loads.observe(time.monotonic() - began)
        self._wanted.discard(ticket)
        self._line.send(Done(ticket))

    def _load(self, fetch: Fetch, end: int, wanted: Callable[[], bool]) -> None:
        batches = self._batches(fetch, end)
        ahead = deque(batch for _, batch in zip(range(BATCHES_AHEAD), batches, strict=False))
        try:
            while ahead:
                units, reads = ahead[0]
                whole: list[list[Bytes]] = []
                for parts in reads:
                    rows = [row for part in parts if (row := _await(part, wanted)) is not None]
                    if len(rows) < len(parts):
                        break
                    whole.append(rows)
                if whole:
                    units.keys = units.keys[: len(whole)]
                    payload = [row for shelf in zip(*whole, strict=True) for row in shelf]
                    self._line.send(units, [b"".join(payload)])
                if len(whole) < len(reads):
                    return
                ahead.popleft()
                ahead.extend(filter(None, [next(batches, None)]))
        finally:
            for part in (part for _, reads in ahead for parts in reads for part in parts):
                part.cancel()

    def _batches(
        self, fetch: Fetch, end: int
    ) -> Iterator[tuple[Units, list[list[Future[Bytes | None]]]]]:
        """Taking one starts its reads: for each unit, one from each shelf."""
        for pool, need in enumerate(fetch.needs):
            blocks = blocks_for(need, end)
            step = batch_units(sum(shelf.size for shelf in need.shelves))
            for first in blocks[::step]:
                keys = fetch.keys[first : min(first + step, end)]
                reads = [[self._tiers.read(s.name(k), s.size) for s in need.shelves] for k in keys]
                yield Units(fetch.ticket, pool, keys), reads

    def _keep_up(self) -> None:
        while self.open and (used := self._used.get()):
            # Last first, so that a prefix outlives what follows it.
            touches = {
                key: [self._tiers.touch(shelf.name(key)) for shelf in used.shelves]
                for key in reversed(used.keys)
            }
            lacking = [
                key
                for key in used.keys
                if not all(_await(touch, lambda: self.open) for touch in touches[key])
            ]
            if lacking:
                self._line.send(Lacking(used.pool, lacking))


def _check(wanted: Callable[[], bool]) -> None:
    if not wanted():
        raise _Unwanted


def _await(future: Future[T], wanted: Callable[[], bool]) -> T:
    while True:
        _check(wanted)
        with suppress(TimeoutError):
            return future.result(GLANCE_SECONDS)


def _start(work: Callable[[], None]) -> None:
    def run() -> None:
        with suppress(Closed, _Unwanted):
            work()

    threading.Thread(target=run, daemon=True).start()
