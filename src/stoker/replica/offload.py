"""The leader's dealings with the store, between steps. It reads what has come, and never waits."""

import time
from typing import cast

from stoker.replica.orders import Install, Save
from stoker.replica.transfers import Transfers
from stoker.scheduler.budget import Pace
from stoker.scheduler.loads import Loads
from stoker.scheduler.scheduler import Gap, Scheduler
from stoker.scheduler.sequence import Sequence
from stoker.store.protocol import (
    Cancel,
    Done,
    Fetch,
    Forget,
    Found,
    Lacking,
    Need,
    ToStore,
    Units,
    Used,
)


class Offload:
    def __init__(
        self, transfers: Transfers, scheduler: Scheduler, pace: Pace, block_size: int, saves: bool
    ) -> None:
        self.loads = Loads(scheduler, pace, block_size, time.monotonic)
        self._transfers, self._shelves = transfers, transfers.shelves
        self._caches, self._size, self._saves = scheduler.caches, block_size, saves

    def exchange(self) -> None:
        """Before each plan, and when the bell rings."""
        client, loads = self._transfers.client, self.loads
        self._transfers.flush()
        for message, payload in client.mail() if client else ():
            match message:
                case Found(ticket, end, shared, units):
                    loads.found(ticket, end, shared, units)
                case Units():
                    self._install(message, payload)
                case Done(ticket):
                    loads.done(ticket)
                case Lacking(pool, keys) if self._saves:
                    found = zip(keys, map(self._caches[pool].pool.find, keys), strict=True)
                    self._save(pool, {key: unit for key, unit in found if unit is not None})
        for ticket in loads.expire():
            self._post(Cancel(ticket, late=True))
        for ticket, gap in loads.begin().items():
            self._post(self._fetch(ticket, gap))
        if not (client and client.connected):
            loads.expire(everything=True)

    def stepped(self, started: list[Sequence]) -> None:
        """After each commit."""
        for pool, cache in enumerate(self._caches):
            finished, cache.finished = cache.finished, {}
            self._save(pool, finished)
            # Or the prefix that is hit most would be the one that the store forgets.
            for sequence in started:
                if blocks := cache.blocks_of_hit(sequence.cached or 0):
                    keys = sequence.keys[blocks.start : blocks.stop]
                    self._post(Used(pool, self._shelves.of(pool), keys))

    def drop(self, sequence: Sequence, *, sound: bool) -> None:
        if (ticket := self.loads.drop(sequence)) is not None:
            self._post(Cancel(ticket, late=False))
        for pool in range(len(self._caches)) if self._saves and not sound else ():
            self._transfers.flush(wait=True)
            self._post(Forget(self._shelves.of(pool), sequence.keys))

    def _fetch(self, ticket: int, gap: Gap) -> Fetch:
        keys = [gap.sequence.key(block, self._size) for block in range(gap.ends[-1])]
        needs = [
            Need(self._shelves.of(pool), cache.hit_units, gap.start)
            for pool, cache in enumerate(self._caches)
        ]
        return Fetch(ticket, keys, gap.ends, needs)

    def _install(self, message: Units, payload: memoryview) -> None:
        if placed := self.loads.deliver(message.ticket, message.pool, message.keys):
            order = Install(message.pool, list(placed), list(placed.values()), {})
            for number, shelf in enumerate(self._shelves.of(message.pool)):
                count = shelf.size * len(message.keys)
                # A view is sent and read like the bytes, and saves a copy.
                order.parts[number], payload = cast(bytearray, payload[:count]), payload[count:]
            self._transfers.install(order)

    def _save(self, pool: int, units: dict[bytes, int]) -> None:
        if units:
            self._transfers.save(Save(pool, list(units), list(units.values())))

    def _post(self, message: ToStore) -> None:
        if self._transfers.client:
            self._transfers.client.post(message)
