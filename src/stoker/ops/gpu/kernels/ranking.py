"""The best of a row, found with no sort. One program has a row.

A rank is an int64 that orders entries by value, and equal ones by the lower index. No two are the
same, so any number of the best are exactly those from some rank up.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

BEYOND = constexpr(1 << 61)
_LAST = constexpr((1 << 30) - 1)


@triton.jit
def rank_of(value: Value, index: Value) -> Value:
    bits = value.to(tl.int32, bitcast=True)
    return (tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) << 30) + (_LAST - index)


@triton.jit
def lowest_rank(value: Value) -> Value:
    return rank_of(value, _LAST)


@triton.jit
def weigh(
    row: Value, length: Value, pivot: Value, top: Value, coldness: Value, WIDE: constexpr
) -> tuple[Value, Value, Value]:
    """The weight from `pivot` up, and the nearest ranks on both sides. With no `top`, each is 1."""
    mass = tl.zeros((WIDE,), tl.float32)
    above, below = tl.full((WIDE,), BEYOND, tl.int64), tl.full((WIDE,), -BEYOND, tl.int64)
    for first in range(0, length, WIDE):
        index = first + tl.arange(0, WIDE)
        value = tl.load(row + index, index < length, 0)
        rank = rank_of(value, index)
        kept = (index < length) & (rank >= pivot)
        if top is None:
            mass += kept.to(tl.float32)
        else:
            mass += tl.where(kept, tl.exp((value - top) * coldness), 0)
        above = tl.where(kept, tl.minimum(above, rank), above)
        below = tl.where((index < length) & (rank < pivot), tl.maximum(below, rank), below)
    return tl.sum(mass, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def cut(
    row: Value, length: Value, low: Value, wanted: Value, top: Value, coldness: Value,
    WIDE: constexpr,
) -> Value:  # fmt: skip
    """The highest rank, from `low` up, that keeps this much weight.

    Each bound jumps to a rank that occurs, so the bisection takes about a dozen passes.
    """
    high = tl.full((), BEYOND, tl.int64)
    while low < high:
        mass, above, below = weigh(row, length, high - (high - low) // 2, top, coldness, WIDE)
        low, high = tl.where(mass >= wanted, above, low), tl.where(mass >= wanted, high, below)
    return low


@triton.jit(do_not_specialize=["first", "length", "stride", "count"])
def best(
    values: Value, out: Value, rows: Value, positions: Value,
    first: Value, length: Value, stride: Value, count: Value, WIDE: constexpr,
) -> None:  # fmt: skip
    """Indices of the `count` best, rising: in these `rows`, or in each up to its position."""
    own = tl.program_id(0).to(tl.int64)
    if positions is None:
        row = values + tl.load(rows + own).to(tl.int64) * stride
    else:
        row, length = values + own * stride, tl.load(positions + first + own) + 1
    least, found = tl.full((), -BEYOND, tl.int64), 0
    if length > count:
        least = cut(row, length, least, count, None, None, WIDE)
    for some in range(0, length, WIDE):
        index = some + tl.arange(0, WIDE)
        value = tl.load(row + index, index < length, 0)
        kept = ((index < length) & (rank_of(value, index) >= least)).to(tl.int32)
        tl.store(out + (first + own) * count + found + tl.cumsum(kept, 0) - 1, index, kept > 0)
        found += tl.sum(kept, 0)
