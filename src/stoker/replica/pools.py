"""Dividing the cache among the kinds of layer."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable

from stoker.config import CacheDtype
from stoker.errors import CheckpointError
from stoker.messages import PoolPlan
from stoker.ops.interface import DeltaState, PagedKV
from stoker.weights.blueprint import Blueprint
from stoker.weights.caches import LayerCache

# The pools are in the proportions that requests of this length need. Much longer or shorter ones
# leave some pool partly unused, or rather full of cached prefixes.
TYPICAL_TOKENS = 8192
TYPICAL_SLOTS = 3  # A state, and snapshots at the end of the prompt and of the reply.
LEAST_SLOTS = 2  # A hit reads one and writes another.
LEAST_CHUNK = 256  # Tokens that a window's pool always has room for, beside the window.
_RECURRENT = 2**31  # Sorts after every window.


class Pools:
    """Gives each layer's cache its pool. A draft's layers keep all their keys, to catch up."""

    def __init__(
        self, blueprints: list[Blueprint], dtype: CacheDtype, block: int, length: int, picture: int
    ) -> None:
        self._block, self._chunk = block, max(LEAST_CHUNK, picture)
        if any(isinstance(c.kind, DeltaState) for each in blueprints[1:] for c in each.caches):
            raise CheckpointError(
                "The draft model has recurrent layers, which cannot take a guess back.",
                "Choose another draft, or the method ngram.",
            )
        groups: dict[int, list[LayerCache]] = defaultdict(list)
        for blueprint in blueprints:
            for cache in blueprint.caches:
                groups[self._group(cache, length) if blueprint is blueprints[0] else 0].append(
                    cache
                )
        self._bytes: dict[int, int] = {}
        for number, (group, caches) in enumerate(sorted(groups.items())):
            stages = Counter[int]()
            for cache in caches:
                stages[cache.stage] += blueprints[0].ops.cache_bytes(cache.kind, dtype)
            each = max(stages.values())  # All have the same units, so the fullest decides.
            self._bytes[group] = each if group == _RECURRENT else each * block
            for cache in caches:
                cache.pool = number

    def least_bytes(self, length: int) -> int:
        """For one request of this length."""
        return sum(self._least(group, length) * each for group, each in self._bytes.items())

    def ample_bytes(self, length: int, requests: int) -> int:
        slots = self._bytes.get(_RECURRENT, 0) * (TYPICAL_SLOTS - LEAST_SLOTS)
        return requests * (self.least_bytes(length) + slots)

    def longest(self, length: int, budget: int) -> int:
        """The longest request, up to `length`, that these bytes hold."""
        return _largest(length, self.least_bytes, budget)

    def with_units(self, first: int, length: int) -> list[PoolPlan]:
        """With this many units in the first pool, and the others in proportion."""
        typical = {
            group: TYPICAL_SLOTS
            if group == _RECURRENT
            else self._least(group, min(length, TYPICAL_TOKENS))
            for group in self._bytes
        }
        pools: list[PoolPlan] = []
        scale = next(iter(typical.values()))
        for group, each in self._bytes.items():
            least = self._least(group, length)
            pools.append(
                PoolPlan(
                    window=group % _RECURRENT,
                    recurrent=group == _RECURRENT,
                    unit_bytes=each,
                    units=max(least, first * typical[group] // scale) if pools else first,
                    request_units=least,
                )
            )
        return pools

    def within(self, budget: int, length: int) -> list[PoolPlan]:
        """The largest that these bytes hold, which must be at least `least_bytes`."""
        (group, each), *_ = self._bytes.items()
        first = _largest(budget // each, lambda n: total(self.with_units(n, length)), budget)
        if first >= self._least(group, length):
            return self.with_units(first, length)
        # The first pool needs more than its proportion, so the others give way.
        least = self.with_units(self._least(group, length), length)[0]
        rest = budget - total([least])
        first = _largest(first + 1, lambda n: total(self.with_units(n, length)[1:]), rest)
        return [least, *self.with_units(first, length)[1:]]

    def _group(self, cache: LayerCache, length: int) -> int:
        if isinstance(cache.kind, DeltaState):
            return _RECURRENT
        window = cache.kind.window if isinstance(cache.kind, PagedKV) else None
        return window if window and self._least(window, length) < self._least(0, length) else 0

    def _least(self, group: int, length: int) -> int:
        if group == _RECURRENT:
            return LEAST_SLOTS
        whole = -(-length // self._block)
        # One more, since a window may start anywhere in a block.
        return min(whole, -(-(group - 1 + self._chunk) // self._block) + 1) if group else whole


def total(pools: list[PoolPlan]) -> int:
    return sum(pool.units * pool.unit_bytes for pool in pools)


def _largest(most: int, cost: Callable[[int], int], budget: int) -> int:
    return bisect_right(range(1, most + 1), budget, key=cost)
