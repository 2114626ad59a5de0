"""The longest hit that the store can supply, from few questions. Reading it finds any holes."""

from bisect import bisect_left
from collections.abc import Callable

from stoker.store.protocol import Fetch, Need


def longest_hit(fetch: Fetch, has: Callable[[bytes], bool]) -> tuple[int, int]:
    """Its end, or 0, and how far a first pool that keeps every block reaches. Both in blocks."""

    def holds(need: Need, block: int) -> bool:
        return has(need.shelves[0].name(fetch.keys[block]))

    def run(need: Need, stop: int) -> int:
        # All or nothing are the usual cases.
        if need.start >= stop or not holds(need, need.start):
            return min(need.start, stop)
        if holds(need, stop - 1):
            return stop
        return bisect_left(range(stop), True, need.start + 1, key=lambda b: not holds(need, b))

    limit, shared = fetch.ends[-1], 0
    for need in fetch.needs:
        if need.reach is None:
            shared = limit = run(need, limit)
    for end in reversed([end for end in fetch.ends if end <= limit]):
        edges = (
            (need, block)
            for need in fetch.needs
            if need.reach
            for block in dict.fromkeys((end - 1, max(0, end - need.reach)))
        )
        if all(holds(*edge) for edge in edges):
            return end, shared
    return 0, shared


def blocks_for(need: Need, end: int) -> range:
    return range(need.start if need.reach is None else max(0, end - need.reach), end)
