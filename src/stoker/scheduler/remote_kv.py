"""The sequences that wait for remote KV: blocks that the KV store may have of their prefixes."""

from typing import NamedTuple

from stoker.ipc.engine_messages import TransferSource
from stoker.scheduler.block_pool import BlockContent
from stoker.scheduler.cache_recovery import CacheRecorder
from stoker.scheduler.running_batch import GENERATION_PROMPT_TOKENS, RunningBatch
from stoker.scheduler.sequence import ExternalLookup, PrefixLookup, Sequence


class MissingBlocks(NamedTuple):
    """The blocks of a sequence that the KV store might supply, by index."""

    sequence: Sequence
    start: int  # The first that the first KV cache group lacks.
    ends: list[int]  # Where a longer hit may end.
    num_local_tokens: int  # The hit that it has without them.
    source: TransferSource | None = None  # A prefill server to ask, in place of the store.


class RemoteKVWaiters:
    """Keeps a sequence out of the waiting queue from `start_lookups` until `finish_lookup`.

    It holds no block meanwhile. What arrives goes into the prefix cache like any other block, and
    the sequence is then admitted with whatever hit there is.
    """

    def __init__(
        self, batch: RunningBatch, block_size: int, recorder: CacheRecorder | None
    ) -> None:
        self.waiting: set[Sequence] = set()
        self._batch = batch
        self._recorder = recorder
        self._queue = batch.queue
        self._prefix_cache = batch.prefix_cache
        self._block_size = block_size

    def start_lookups(self) -> list[MissingBlocks]:
        """Choose the sequences to look up, and take them out of the queue.

        Only those that there is room to admit are chosen, so that loaded blocks are not evicted.
        """
        batch = self._batch
        if not batch.loads_from_store:
            return []
        lookups: list[MissingBlocks] = []
        passed: list[Sequence] = []
        num_free_slots = batch.max_num_seqs - len(batch.running) - len(self.waiting)
        # A request with nothing running may also take a batch slot from a parallel request.
        num_extra_slots = sum(len(group.running) - 1 for group in self._queue.running_parallel)
        room = [manager.pool.num_available for manager in batch.managers]
        for other in self.waiting:
            assert other.external_lookup
            room = _subtract(room, other.external_lookup.blocks_needed)
        while head := self._queue.peek():
            num_slots = num_free_slots
            if not self._queue.group_of(head).num_active:
                num_slots += num_extra_slots
            if num_slots <= len(lookups) + len(passed):
                break
            missing = None
            if head not in batch.paused:
                if not head.external_lookup and (lookup := self._look_up_within(head, room)):
                    missing = self._find_missing_blocks(head, lookup)
                if not head.external_lookup:
                    break
                room = _subtract(room, head.external_lookup.blocks_needed)
                if min(room) < 0:
                    break
            self._queue.take(head)
            if missing:
                self.waiting.add(head)
                self._mark_recently_used(head, missing.start * self._block_size)
                lookups.append(missing)
            else:
                passed.append(head)
        for sequence in reversed(passed):
            self._queue.put_back(sequence)
        return lookups

    def allocate_loaded_blocks(self, group_id: int, contents: list[BlockContent]) -> dict[int, int]:
        """Cache a new block for each content that the group lacks, and return them by its index.

        The caller must fill the blocks before the next step is scheduled.
        """
        pool = self._batch.managers[group_id].pool
        blocks = {}
        for index, content in enumerate(contents):
            if pool.num_available and pool.get_cached_block(content.block_hash) is None:
                blocks[index] = pool.allocate()
                pool.cache_block(blocks[index], content)
        pool.free_blocks(list(blocks.values()))
        if self._recorder:
            self._recorder.flush()
        return blocks

    def finish_lookup(
        self, sequence: Sequence, num_shared_tokens: int = 0, *, look_again: bool = False
    ) -> None:
        """Return a sequence to the waiting queue."""
        assert sequence.external_lookup
        self.waiting.remove(sequence)
        if look_again:
            sequence.external_lookup = None
        else:
            lookup = sequence.external_lookup
            sequence.external_lookup = lookup._replace(num_shared_tokens=num_shared_tokens)
        self._mark_recently_used(sequence, self._prefix_cache.look_up(sequence).num_shared_tokens)
        self._queue.put_back(sequence)

    def _look_up_within(self, sequence: Sequence, room: list[int]) -> PrefixLookup | None:
        """Look a sequence up in the prefix cache. None if it needs more blocks than `room`."""
        if sequence.prefix_lookup and self._batch.running:
            estimate = self._prefix_cache.estimate(sequence)
            if min(_subtract(room, estimate.blocks_needed)) < 0:
                return None
        lookup = self._prefix_cache.look_up(sequence)
        return lookup if min(_subtract(room, lookup.blocks_needed)) >= 0 else None

    def _find_missing_blocks(
        self, sequence: Sequence, lookup: PrefixLookup
    ) -> MissingBlocks | None:
        """Mark a sequence as looked up. None if the store could not lengthen its hit."""
        size = self._block_size
        self._batch.looked_up.add(sequence)
        sequence.external_lookup = ExternalLookup(
            lookup.num_hit_tokens, lookup.blocks_needed, sequence.max_cache_hit
        )
        first_end, last_end = lookup.num_hit_tokens + size, sequence.max_cache_hit
        source = None
        if sequence.kv_transfer and not sequence.num_output_tokens:
            source = sequence.kv_transfer.source
        if source:
            exported_end = self._find_exported_end(sequence)
            if exported_end < first_end:
                return None
            first_end = exported_end
        ends = [
            end // size
            for end in range(first_end, last_end + 1, size)
            if self._prefix_cache.last_boundary(sequence, end) == end
        ]
        start = lookup.num_shared_tokens // size
        return MissingBlocks(sequence, start, ends, lookup.num_hit_tokens, source) if ends else None

    def _find_exported_end(self, sequence: Sequence) -> int:
        """The longest hit that a prefill server has after computing this prompt."""
        limit = sequence.max_cache_hit
        if any(manager.plan.is_recurrent for manager in self._batch.managers):
            limit = min(limit, len(sequence.token_ids) - GENERATION_PROMPT_TOKENS)  # A snapshot.
        return self._prefix_cache.last_boundary(sequence, limit)

    def _mark_recently_used(self, sequence: Sequence, num_tokens: int) -> None:
        """Protect the cached prefix of a sequence from eviction while it waits."""
        pool = self._batch.managers[0].pool
        for block_hash in reversed(sequence.block_hashes[: num_tokens // self._block_size]):
            if (block := pool.get_cached_block(block_hash)) is not None:
                pool.mark_recently_used(block)


def _subtract(room: list[int], blocks_needed: list[int]) -> list[int]:
    return [available - needed for available, needed in zip(room, blocks_needed, strict=True)]
