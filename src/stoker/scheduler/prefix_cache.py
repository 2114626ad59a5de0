"""Prefix cache lookups across all KV cache groups."""

from stoker.intmath import round_down
from stoker.scheduler.kv_cache_manager import CacheManager
from stoker.scheduler.prompt_logprobs import PromptLogprobsCache
from stoker.scheduler.sequence import PrefixLookup, Sequence


class PrefixCache:
    """Finds the longest prefix of a sequence that every KV cache group has cached.

    A sequence keeps its last lookup, so that it can wait for many steps without repeating it.
    """

    def __init__(
        self,
        managers: list[CacheManager],
        logprobs: PromptLogprobsCache,
        block_size: int,
        *,
        is_enabled: bool,
        bidirectional_mm: bool,
    ) -> None:
        self._managers = managers
        self._logprobs = logprobs
        # A hit on a window or a state needs the logprobs of earlier blocks, which it does not need
        # themselves. So only full attention's blocks take their logprobs with them.
        if not (managers[0].plan.sliding_window or managers[0].plan.is_recurrent):
            managers[0].pool.on_evict = logprobs.evict
        self._block_size = block_size
        self._is_enabled = is_enabled
        self._bidirectional_mm = bidirectional_mm

    def look_up(self, sequence: Sequence) -> PrefixLookup:
        """Find exactly what is cached. The cost grows with the length of the prefix."""
        self._logprobs.look_up(sequence)
        hit, shared = self._find_longest_hits(sequence)
        sequence.prefix_lookup = PrefixLookup(
            num_hit_tokens=hit,
            num_shared_tokens=shared,
            blocks_needed=[manager.num_blocks_needed(sequence, hit) for manager in self._managers],
            first_missing_block=self._first_missing_block(sequence, shared // self._block_size),
            is_held=self._is_held(sequence, shared),
        )
        return sequence.prefix_lookup

    def estimate(self, sequence: Sequence) -> PrefixLookup:
        """Bring the last lookup up to date, at a cost that grows only with what has changed.

        The result may be stale, so it can show that a sequence must wait, but cannot admit one.
        """
        last = sequence.prefix_lookup
        if last is None:
            return self.look_up(sequence)
        self._logprobs.extend_lookup(sequence)
        shared = last.num_shared_tokens
        first_missing = self._first_missing_block(sequence, last.first_missing_block)
        if first_missing > last.first_missing_block:
            shared = first_missing * self._block_size
        elif self._is_held(sequence, shared) == last.is_held:
            return last
        groups_agreed = last.num_hit_tokens == last.num_shared_tokens
        sequence.prefix_lookup = PrefixLookup(
            num_hit_tokens=shared if groups_agreed else last.num_hit_tokens,
            num_shared_tokens=shared,
            blocks_needed=[0] * len(self._managers),  # Unknown, so a full lookup will follow.
            first_missing_block=first_missing,
            is_held=self._is_held(sequence, shared),
        )
        return sequence.prefix_lookup

    def last_boundary(self, sequence: Sequence, limit: int) -> int:
        """The last position up to `limit` at which a hit may end.

        That is the end of a block, and not inside an image with bidirectional attention.
        """
        limit = max(0, round_down(limit, self._block_size))
        while self._bidirectional_mm and (item := next(sequence.mm_items_in(limit, limit), None)):
            limit = round_down(item.start, self._block_size)
        return limit

    def _find_longest_hits(self, sequence: Sequence) -> tuple[int, int]:
        """The longest hit in every group, and the longest in the first group."""
        if not self._is_enabled:
            return 0, 0
        shared = self._find_common_hit(sequence, sequence.max_cache_hit, self._managers[:1])
        if len(self._managers) == 1:
            return shared, shared
        return self._find_common_hit(sequence, shared, self._managers), shared

    def _find_common_hit(self, sequence: Sequence, hit: int, managers: list[CacheManager]) -> int:
        """Shorten `hit` until it ends at a boundary and each of these groups can supply it."""
        while True:
            before = hit = self.last_boundary(sequence, hit)
            for manager in managers:
                hit = manager.find_longest_cache_hit(sequence, hit)
            if hit == before or (len(managers) == 1 and hit == self.last_boundary(sequence, hit)):
                return hit

    def _first_missing_block(self, sequence: Sequence, index: int) -> int:
        """The first block from `index` on that the first group lacks."""
        stop = sequence.max_cache_hit // self._block_size if self._is_enabled else 0
        while index < stop and self._managers[0].get_cached_block(sequence, index) is not None:
            index += 1
        return index

    def _is_held(self, sequence: Sequence, num_tokens: int) -> bool:
        """Whether another sequence holds the end of this prefix, which then takes no room."""
        if not num_tokens:
            return False
        manager = self._managers[0]
        block = manager.get_cached_block(sequence, num_tokens // self._block_size - 1)
        return block is not None and manager.pool.is_held(block)
