"""Every rank's part in saving and loading. Orders keep their place among the steps.

A rank sends its own bytes to the store. Loaded ones come through the leader, so that no rank ever
waits for the store, and none can have a block that another lacks.
"""

import socket
from collections import deque
from collections.abc import Callable

from msgspec import structs

from stoker.ops.interface import Copy
from stoker.replica.orders import Install, Save
from stoker.replica.peers import Peers
from stoker.replica.shelves import Shelves
from stoker.store.client import Client
from stoker.store.protocol import Put, batch_units

LEAVING_BYTES = 512 << 20  # They hold device memory and pinned memory.


class Transfers:
    def __init__(self, shelves: Shelves, peers: Peers | None) -> None:
        self.shelves, self._peers = shelves, peers
        self.client: Client | None = None
        self._unsent = 0
        self._leaving: deque[tuple[Put, Copy[bytes]]] = deque()  # On their way from the device.
        self._leaving_bytes = 0

    def connect(self, connection: socket.socket) -> None:
        if self.client:
            self.client.close()
        self.client = Client(connection)

    def save(self, order: Save) -> None:
        self._spread(lambda *_: order)
        for part in self.shelves.saved_here(order.pool):
            step = batch_units(part.shelf.size)
            for first in range(0, len(order.keys), step):
                keys, units = order.keys[first : first + step], order.units[first : first + step]
                if self.client and self.client.has_room and self._leaving_bytes < LEAVING_BYTES:
                    rows = self.shelves.copy_out(part, units)
                    self._leaving.append((Put(part.shelf, keys, self._unsent), rows))
                    self._leaving_bytes += part.shelf.size * len(keys)
                    self._unsent = 0
                else:
                    self._unsent += len(keys)
                self.flush()

    def flush(self, *, wait: bool = False) -> None:
        while self.client and self._leaving and (wait or self._leaving[0][1].ready()):
            put, rows = self._leaving.popleft()
            self._leaving_bytes -= put.shelf.size * len(put.keys)
            if self.client.has_room:
                self.client.post(put, rows.wait())
            else:
                self._unsent += len(put.keys)

    def install(self, order: Install) -> None:
        parts = self.shelves.parts[order.pool]

        def share(stage: int, shard: int) -> Install:
            """A stage's first rank also takes what it is to pass on."""
            wanted = {
                number: data
                for number, data in order.parts.items()
                if parts[number].is_on(stage, shard) or (not shard and parts[number].stage >= stage)
            }
            return structs.replace(order, parts=wanted)

        self._spread(share)
        self.shelves.copy_in(order)

    def _spread(self, order_for: Callable[[int, int], Save | Install]) -> None:
        place = self.shelves.place
        if self._peers and not place.shard:
            for shard in range(1, place.layout.tensor):
                self._peers.tell(place.rank + shard, order_for(place.stage, shard))
            if place.stage + 1 < place.layout.pipeline:
                self._peers.pass_on(order_for(place.stage + 1, 0))
