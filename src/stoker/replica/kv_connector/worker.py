"""The worker's half of the KV connector, which copies blocks on every rank.

A rank sends its own shard of a block to the KV store. Loaded blocks come through the driver, in
order among the steps. So no rank ever waits for the store, and none has a block that another lacks.
"""

import socket
from collections import deque
from collections.abc import Callable

from msgspec import structs

from stoker.ops.interface import Copy
from stoker.replica.ranks import LoadBlocks, RankChannels, SaveBlocks
from stoker.replica.shelves import Shelves
from stoker.store.client import Client
from stoker.store.protocol import Put, batch_units

# Saves that are still being copied off the device hold device memory and pinned memory.
MAX_PENDING_SAVE_BYTES = 512 << 20


class KVConnectorWorker:
    """Executes SaveBlocks and LoadBlocks on this rank, and forwards them to the ranks after it."""

    def __init__(self, layout: Shelves, channels: RankChannels | None) -> None:
        self.layout = layout
        self.client: Client | None = None
        self._channels = channels
        self._num_dropped_saves = 0  # Since the last one that was sent, which reports them.
        self._pending_saves: deque[tuple[Put, Copy[bytes]]] = deque()
        self._pending_save_bytes = 0

    def connect(self, connection: socket.socket) -> None:
        """Use a new connection to the KV store, in place of any earlier one."""
        if self.client:
            self.client.close()
        self.client = Client(connection)

    def save(self, command: SaveBlocks) -> None:
        """Start saving blocks. If the store or the copies are behind, the saves are dropped."""
        self._forward(lambda _pp_rank, _tp_rank: command)
        for shard in self.layout.saved_here(command.group_id):
            batch_size = batch_units(shard.namespace.size)
            for first in range(0, len(command.block_hashes), batch_size):
                block_hashes = command.block_hashes[first : first + batch_size]
                block_ids = command.block_ids[first : first + batch_size]
                has_room = self._pending_save_bytes < MAX_PENDING_SAVE_BYTES
                if self.client and self.client.has_room and has_room:
                    put = Put(shard.namespace, block_hashes, self._num_dropped_saves)
                    self._pending_saves.append((put, self.layout.copy_out(shard, block_ids)))
                    self._pending_save_bytes += shard.namespace.size * len(block_hashes)
                    self._num_dropped_saves = 0
                else:
                    self._num_dropped_saves += len(block_hashes)
                self.flush()

    def flush(self, *, wait: bool = False) -> None:
        """Send the saves whose copies have reached the host, or with `wait`, all of them."""
        while self.client and self._pending_saves:
            put, copy = self._pending_saves[0]
            if not (wait or copy.ready()):
                return
            self._pending_saves.popleft()
            self._pending_save_bytes -= put.shelf.size * len(put.keys)
            if self.client.has_room:
                self.client.post(put, copy.wait())
            else:
                self._num_dropped_saves += len(put.keys)

    def load(self, command: LoadBlocks) -> None:
        """Copy this rank's shards of loaded blocks into its KV cache."""
        shards = self.layout.shards[command.group_id]

        def command_for(pp_rank: int, tp_rank: int) -> LoadBlocks:
            """That rank's shards. A stage's first rank also gets those that it is to forward."""
            data = {
                index: payload
                for index, payload in command.shards.items()
                if shards[index].is_on(pp_rank, tp_rank)
                or (tp_rank == 0 and shards[index].pp_rank >= pp_rank)
            }
            return structs.replace(command, shards=data)

        self._forward(command_for)
        self.layout.copy_in(command)

    def _forward(self, command_for: Callable[[int, int], SaveBlocks | LoadBlocks]) -> None:
        """From a stage's first rank, send a command to its other ranks and to the next stage."""
        info = self.layout.rank_info
        if self._channels and info.shard == 0:
            for tp_rank in range(1, info.layout.tensor):
                self._channels.send(info.rank + tp_rank, command_for(info.stage, tp_rank))
            if info.stage + 1 < info.layout.pipeline:
                self._channels.send_to_next_stage(command_for(info.stage + 1, 0))
