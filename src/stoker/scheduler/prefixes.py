"""Prefix cache lookups, and how a sequence that waits for many steps avoids repeating them."""

from stoker.scheduler.caches import Cache
from stoker.scheduler.sequence import Lookup, Sequence


class Prefixes:
    def __init__(
        self, caches: list[Cache], block_size: int, *, enabled: bool, whole_pictures: bool
    ) -> None:
        self._caches, self._size = caches, block_size
        self._enabled, self._whole_pictures = enabled, whole_pictures

    def look_up(self, sequence: Sequence) -> Lookup:
        """What the pools hold of it now. This reads the whole prefix."""
        hit, shared = self.hit(sequence)
        needs = [cache.need(sequence, hit) for cache in self._caches]
        matched = self._match(sequence, shared // self._size)
        sequence.lookup = Lookup(hit, shared, needs, matched, self._is_held(sequence, shared))
        return sequence.lookup

    def estimate(self, sequence: Sequence) -> Lookup:
        """The last lookup, brought up to date at a cost that follows only what has changed.

        It may be stale, so it can tell that a sequence must wait, but cannot admit one.
        """
        last = sequence.lookup
        if last is None:
            return self.look_up(sequence)
        matched = self._match(sequence, last.matched)
        if matched == last.matched and self._is_held(sequence, last.shared) == last.held:
            return last
        shared = matched * self._size if matched > last.matched else last.shared
        hit = shared if last.hit == last.shared else last.hit
        unknown = [0] * len(self._caches)
        sequence.lookup = Lookup(hit, shared, unknown, matched, self._is_held(sequence, shared))
        return sequence.lookup

    def hit(self, sequence: Sequence) -> tuple[int, int]:
        """The longest prefix that every pool can supply, and the longest that the first can."""
        if not self._enabled:
            return 0, 0
        shared = self._agree(sequence, sequence.reusable, self._caches[:1])
        return self._agree(sequence, shared, self._caches) if self._caches[1:] else shared, shared

    def boundary(self, sequence: Sequence, limit: int) -> int:
        """The last place up to `limit` where a hit may end."""
        limit = max(0, limit - limit % self._size)
        while self._whole_pictures and (cut := next(sequence.pictures_in(limit, limit), None)):
            limit = cut.start - cut.start % self._size
        return limit

    def _agree(self, sequence: Sequence, hit: int, caches: list[Cache]) -> int:
        while True:
            before = hit = self.boundary(sequence, hit)
            for cache in caches:
                hit = cache.longest_hit(sequence, hit)
            if hit == before or (not caches[1:] and hit == self.boundary(sequence, hit)):
                return hit

    def _match(self, sequence: Sequence, block: int) -> int:
        """The first block from this one on that the first pool lacks."""
        stop = sequence.reusable // self._size if self._enabled else 0
        while block < stop and self._caches[0].find(sequence, block) is not None:
            block += 1
        return block

    def _is_held(self, sequence: Sequence, tokens: int) -> bool:
        """Whether another sequence holds the end of this prefix, which then takes no room."""
        cache = self._caches[0]
        unit = cache.find(sequence, tokens // self._size - 1) if tokens else None
        return unit is not None and cache.pool.is_held(unit)
