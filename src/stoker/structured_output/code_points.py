"""Sets of characters, as ranges of code points."""

import sys
from collections.abc import Iterable
from functools import lru_cache

Ranges = tuple[tuple[int, int], ...]  # Inclusive, sorted and not adjacent.

ALL_CODE_POINTS: Ranges = ((0, 0xD7FF), (0xE000, sys.maxunicode))  # UTF-8 has no surrogates.


def merge_ranges(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """Sort ranges, join those that touch or overlap, and remove the surrogates."""
    joined: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if joined and low <= joined[-1][1] + 1:
            joined[-1] = (joined[-1][0], max(high, joined[-1][1]))
        else:
            joined.append((low, high))
    clipped = ((max(low, a), min(high, b)) for low, high in joined for a, b in ALL_CODE_POINTS)
    return tuple((low, high) for low, high in clipped if low <= high)


@lru_cache(256)
def complement(ranges: Ranges) -> Ranges:
    lows = [0, *(high + 1 for _, high in ranges)]
    highs = [*(low - 1 for low, _ in ranges), sys.maxunicode]
    return merge_ranges((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)
