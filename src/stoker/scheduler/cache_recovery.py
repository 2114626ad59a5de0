"""Keeps the record of committed blocks up to date, and adopts it from a worker that was killed.

The record may name a block only if no launched work writes what it describes, and every rank has
completed the work that did. So a block leaves the record before anything overwrites it, and enters
it after its step has completed. Only the uncomputed end of a sequence's last block is written while
it is recorded, and the next worker computes that again.
"""

from array import array
from collections.abc import Iterable

from stoker.intmath import ceil_div
from stoker.scheduler.block_pool import BlockContent
from stoker.scheduler.block_record import BlockRecord, SequenceRecord
from stoker.scheduler.output import NO_SLOT
from stoker.scheduler.running_batch import RunningBatch
from stoker.scheduler.sequence import BlockTable, Sequence


class CacheRecorder:
    """Writes a scheduler's KV cache state to a `BlockRecord`, and starts from what is in it."""

    def __init__(
        self, record: BlockRecord, batch: RunningBatch, block_size: int, *, prefix_caching: bool
    ) -> None:
        self._record = record
        self._batch = batch
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        # The previous worker's sequences, by request id, until an API server resubmits them.
        self._unclaimed = {each.request_id: each for each in record.read_sequences()}
        for group_id, manager in enumerate(batch.managers):
            cached = record.tables[group_id].read()
            blocks: dict[int, BlockContent | None] = {
                block: cached[block] for block in _eviction_order(cached)
            }
            for sequence in self._unclaimed.values():
                for block in self._blocks_of(sequence, group_id):
                    blocks[block] = blocks.pop(block, None)  # These are evicted last.
            manager.pool.adopt(blocks)
        self._changes = [manager.pool.watch() for manager in batch.managers]
        # By group and block id: its content, and the batch whose completion shows that it is there.
        self._unrecorded: dict[tuple[int, int], tuple[BlockContent, int]] = {}
        self._last_launched_id = self._last_completed_id = -1

    def resume(self, sequence: Sequence) -> None:
        """Let a new sequence run on from the previous worker's blocks, if they are still there."""
        record = self._unclaimed.pop(sequence.request_id, None)
        if record is None or record.is_long != sequence.is_long:
            return
        # A record is ahead of a sequence whose last outputs never reached its API server.
        if record.num_tokens > sequence.max_cache_hit:
            return
        if record.checksum != sequence.checksum(record.num_tokens):
            return
        for group_id, manager in enumerate(self._batch.managers):
            if not all(map(manager.pool.is_adopted, self._blocks_of(record, group_id))):
                return
        tables = {group_id: self._table_of(record, group_id) for group_id in record.block_tables}
        if self._batch.adopt(sequence, record.num_tokens, tables, record.state_slot):
            sequence.num_cached_tokens = record.num_cached_tokens
            sequence.num_external_tokens = record.num_external_tokens

    def before_launch(self, batch_id: int) -> None:
        """Update the record before a batch is launched."""
        self.flush()
        self._last_launched_id = batch_id

    def after_commit(self, batch_id: int) -> None:
        """Note the blocks that a batch has put in the prefix cache. It may still be running."""
        self._take_changes(batch_id)

    def after_completion(self, batch_id: int, sequences: Iterable[Sequence]) -> None:
        """Note that every rank has completed a committed batch, and all earlier work."""
        self._last_completed_id = batch_id
        for sequence in sequences:
            self._batch.confirm(sequence)

    def flush(self) -> None:
        """Update the record. Call it before anything but a batch writes to the KV cache.

        It follows the sending of a step's outputs, so that the API servers are not behind it.
        """
        # Blocks from the KV store are there once the next batch has completed.
        self._take_changes(self._last_launched_id + 1)
        # Sequences go first, or one could be resumed inside a block that is cached as full.
        self._record.write_sequences(
            [_describe(each) for each in self._batch.running if each.num_confirmed_tokens]
        )
        for (group_id, block), (content, batch_id) in list(self._unrecorded.items()):
            if batch_id <= self._last_completed_id:
                self._record.tables[group_id].add(block, content)
                del self._unrecorded[group_id, block]

    def _take_changes(self, batch_id: int) -> None:
        for group_id, changes in enumerate(self._changes):
            for block, content, is_cached in changes:
                if not is_cached:
                    self._record.tables[group_id].remove(block)
                    self._unrecorded.pop((group_id, block), None)
                elif self._prefix_caching:  # Without it, loaded blocks are cached only briefly.
                    self._unrecorded[group_id, block] = content, batch_id
            changes.clear()

    def _table_of(self, record: SequenceRecord, group_id: int) -> BlockTable:
        first_held, block_ids = record.block_tables[group_id]
        num_blocks = ceil_div(record.num_tokens, self._block_size)
        return BlockTable(array("i", block_ids)[:num_blocks], first_held)

    def _blocks_of(self, record: SequenceRecord, group_id: int) -> list[int]:
        if group_id not in record.block_tables:
            return [record.state_slot]
        table = self._table_of(record, group_id)
        return table.block_ids[table.first_held :].tolist()


def _describe(sequence: Sequence) -> SequenceRecord:
    return SequenceRecord(
        sequence.request_id,
        sequence.num_confirmed_tokens,
        sequence.checksum(sequence.num_confirmed_tokens),
        sequence.is_long,
        sequence.num_cached_tokens or 0,
        sequence.num_external_tokens,
        sequence.state_slots.confirmed if sequence.state_slots else NO_SLOT,
        {
            group_id: (table.first_held, table.block_ids.tobytes())
            for group_id, table in sequence.block_tables.items()
        },
    )


def _eviction_order(cached: dict[int, BlockContent]) -> list[int]:
    """Order blocks, given oldest first, so that a prefix is evicted after all that follows it."""
    unplaced: dict[bytes | None, int] = {each.block_hash: block for block, each in cached.items()}
    newest_first: list[int] = []
    for content in reversed(cached.values()):
        chain = []
        block_hash: bytes | None = content.block_hash
        while (block := unplaced.pop(block_hash, None)) is not None:
            chain.append(block)
            block_hash = cached[block].parent_hash
        newest_first += reversed(chain)
    return newest_first[::-1]
