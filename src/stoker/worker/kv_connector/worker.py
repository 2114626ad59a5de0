"""The worker's half of the KV connector, which copies blocks on every rank.

A rank sends its own shard of a block to the KV store. Loaded blocks come through the driver, in
order among the steps. So no rank ever waits for the store, and none has a block that another lacks.
"""

import socket
from collections import deque
from collections.abc import Callable

from msgspec import structs

from stoker.kv_store.client import StoreClient
from stoker.kv_store.protocol import Put, blocks_per_batch
from stoker.ops.interface import PendingCopy
from stoker.worker.kv_connector.layout import StoreLayout
from stoker.worker.ranks import LoadBlocks, RankChannels, SaveBlocks

# Saves that are still being copied off the device hold device memory and pinned memory.
MAX_PENDING_SAVE_BYTES = 512 << 20


class KVConnectorWorker:
    """Executes SaveBlocks and LoadBlocks on this rank, and forwards them to the ranks after it."""

    def __init__(self, layout: StoreLayout, channels: RankChannels | None) -> None:
        self.layout = layout
        self.client: StoreClient | None = None
        self._channels = channels
        self._num_dropped_saves = 0  # Since the last one that was sent, which reports them.
        self._pending_saves: deque[tuple[Put, PendingCopy[bytes]]] = deque()
        self._pending_save_bytes = 0

    def connect(self, connection: socket.socket) -> None:
        """Use a new connection to the KV store, in place of any earlier one."""
        if self.client:
            self.client.close()
        self.client = StoreClient(connection)

    def save(self, command: SaveBlocks) -> None:
        """Start saving blocks. If the store or the copies are behind, the saves are dropped."""
        self._forward(lambda _pp_rank, _tp_rank: command)
        for shard in self.layout.shards_saved_here(command.group_id):
            batch_size = blocks_per_batch(shard.namespace.block_bytes)
            for first in range(0, len(command.block_hashes), batch_size):
                block_hashes = command.block_hashes[first : first + batch_size]
                block_ids = command.block_ids[first : first + batch_size]
                has_room = self._pending_save_bytes < MAX_PENDING_SAVE_BYTES
                if self.client and self.client.has_room and has_room:
                    put = Put(shard.namespace, block_hashes, self._num_dropped_saves)
                    self._pending_saves.append((put, self.layout.copy_out(shard, block_ids)))
                    self._pending_save_bytes += shard.namespace.block_bytes * len(block_hashes)
                    self._num_dropped_saves = 0
                else:
                    self._num_dropped_saves += len(block_hashes)
                self.flush()

    def flush(self, *, wait: bool = False) -> None:
        """Send the saves whose copies have reached the host, or with `wait`, all of them."""
        while self.client and self._pending_saves:
            put, copy = self._pending_saves[0]
            if not (wait or copy.is_ready()):
                return
            self._pending_saves.popleft()
            self._pending_save_bytes -= put.namespace.block_bytes * len(put.block_hashes)
            if self.client.has_room:
                self.client.send_nowait(put, copy.wait())
            else:
                self._num_dropped_saves += len(put.block_hashes)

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
        if self._channels and info.tp_rank == 0:
            for tp_rank in range(1, info.parallel_config.tensor_parallel_size):
                self._channels.send(info.rank + tp_rank, command_for(info.pp_rank, tp_rank))
            if info.pp_rank + 1 < info.parallel_config.pipeline_parallel_size:
                self._channels.send_to_next_stage(command_for(info.pp_rank + 1, 0))
