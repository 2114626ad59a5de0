"""The scheduler's half of the KV connector, which runs on the driver rank between steps."""

import time
from typing import cast

from stoker.config import KVStoreConfig
from stoker.kv_store.protocol import (
    Blocks,
    Cancel,
    Delete,
    Done,
    Fetch,
    Found,
    GroupQuery,
    Missing,
    ToStore,
    Touch,
)
from stoker.scheduler.budget import StepTimeModel
from stoker.scheduler.load_deadlines import LoadDeadlines
from stoker.scheduler.remote_kv import MissingBlocks
from stoker.scheduler.scheduler import Scheduler
from stoker.scheduler.sequence import Sequence
from stoker.worker.kv_connector.worker import KVConnectorWorker
from stoker.worker.ranks import LoadBlocks, SaveBlocks


class KVConnectorScheduler:
    """Decides which blocks to load and to save. It never waits for the KV store."""

    def __init__(
        self,
        worker: KVConnectorWorker,
        scheduler: Scheduler,
        time_model: StepTimeModel,
        block_size: int,
        store: KVStoreConfig,
    ) -> None:
        self.loads = LoadDeadlines(scheduler.remote_kv, time_model, block_size, time.monotonic)
        self._worker = worker
        self._layout = worker.layout
        self._managers = scheduler.managers
        self._block_size = block_size
        self._saves = store.is_kv_producer
        self._sequences = scheduler.sequences
        # A store that is there only for KV transfer is left out of all other requests.
        self._offloads = store.transfer is None or store.transfer.offloads
        self._wants_saves = self._offloads

    def poll_store(self) -> None:
        """Handle the store's answers, expire late loads, and start new ones.

        Call it before each step, and when the store client's wakeup fd becomes readable.
        """
        client = self._worker.client
        # An idle worker sleeps, and its last saves must not wait for that.
        self._worker.flush(wait=not self._sequences)
        if self._saves and not self._offloads:
            transfers = (sequence.kv_transfer for sequence in self._sequences.values())
            self._wants_saves = any(transfer.exports for transfer in transfers if transfer)
        for message, payload in client.receive_pending() if client else ():
            match message:
                case Found(fetch_id, end, num_shared_blocks, num_blocks):
                    self.loads.on_found(fetch_id, end, num_shared_blocks, num_blocks)
                case Blocks():
                    self._load(message, payload)
                case Done(fetch_id):
                    self.loads.on_done(fetch_id)
                case Missing(group_id, block_hashes) if self._saves:
                    self._save_if_cached(group_id, block_hashes)
        for fetch_id in self.loads.expire_overdue():
            self._send(Cancel(fetch_id, timed_out=True))
        for fetch_id, missing in self.loads.start_loads().items():
            if missing.source or self._offloads:
                self._send(self._make_fetch(fetch_id, missing))
            else:
                self.loads.on_done(fetch_id)
        if not (client and client.is_connected):
            self.loads.expire_all()

    def after_commit(self, started: list[Sequence]) -> None:
        """Save the blocks that a step filled, and report the cache hits of those that it started.

        Without that report, the prefix that is hit most would be the one that the store evicts.
        """
        for group_id, manager in enumerate(self._managers):
            if self._wants_saves:
                self._save(group_id, manager.blocks_to_save)
            manager.blocks_to_save.clear()
            for sequence in started if self._wants_saves else ():
                if indices := manager.blocks_of_hit(sequence.num_cached_tokens or 0):
                    block_hashes = sequence.block_hashes[indices.start : indices.stop]
                    self._send(Touch(group_id, self._layout.namespaces(group_id), block_hashes))

    def request_finished(self, sequence: Sequence, *, is_cacheable: bool) -> None:
        """Cancel a sequence's load. Unless `is_cacheable`, also delete its blocks in the store."""
        if (fetch_id := self.loads.drop(sequence)) is not None:
            self._send(Cancel(fetch_id, timed_out=False))
        if self._saves and not is_cacheable:
            for group_id in range(len(self._managers)):
                self._worker.flush(wait=True)  # No save may arrive after the deletion.
                self._send(Delete(self._layout.namespaces(group_id), sequence.block_hashes))

    def _make_fetch(self, fetch_id: int, missing: MissingBlocks) -> Fetch:
        indices = range(missing.ends[-1])
        block_hashes = [missing.sequence.block_hash(i, self._block_size) for i in indices]
        queries = []
        for group_id, manager in enumerate(self._managers):
            query = GroupQuery(self._layout.namespaces(group_id), None, missing.start)
            if manager.plan.sliding_window or manager.plan.is_recurrent:
                query.window_starts = {
                    end: manager.blocks_of_hit(end * self._block_size).start for end in missing.ends
                }
            queries.append(query)
        return Fetch(fetch_id, block_hashes, missing.ends, queries, missing.source)

    def _load(self, message: Blocks, payload: memoryview) -> None:
        """Copy the blocks that have arrived into the KV cache, if they are still wanted."""
        block_ids = self.loads.on_blocks(
            message.fetch_id, message.group_index, message.block_hashes
        )
        if not block_ids:
            return
        command = LoadBlocks(
            message.group_index, list(block_ids), list(block_ids.values()), shards={}
        )
        start = 0
        for index, namespace in enumerate(self._layout.namespaces(message.group_index)):
            stop = start + namespace.block_bytes * len(message.block_hashes)
            # A view is sent and read like the bytes themselves, and saves a copy.
            command.shards[index] = cast(bytearray, payload[start:stop])
            start = stop
        self._worker.load(command)

    def _save_if_cached(self, group_id: int, block_hashes: list[bytes]) -> None:
        pool = self._managers[group_id].pool
        found = {block_hash: pool.get_cached_block(block_hash) for block_hash in block_hashes}
        self._save(group_id, {key: block for key, block in found.items() if block is not None})

    def _save(self, group_id: int, blocks: dict[bytes, int]) -> None:
        if blocks:
            self._worker.save(SaveBlocks(group_id, list(blocks), list(blocks.values())))

    def _send(self, message: ToStore) -> None:
        if self._worker.client:
            self._worker.client.send_nowait(message)
