"""Top-k and top-p thresholds by bisection, with no sort. One program takes one row.

A sort key is an int64 that orders entries by value, and equal values by the lower index. No two
are equal, so the top entries, however many, are exactly those from some sort key up.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

KEY_BOUND = constexpr(1 << 61)  # Above the magnitude of every sort key.
_MAX_INDEX = constexpr((1 << 30) - 1)


@triton.jit
def sort_key(value: Value, index: Value) -> Value:
    bits = value.to(tl.int32, bitcast=True)
    ordered_bits = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64)
    return (ordered_bits << 30) + (_MAX_INDEX - index)


@triton.jit
def min_sort_key(value: Value) -> Value:
    """The lowest sort key that an entry of this value can have."""
    return sort_key(value, _MAX_INDEX)


@triton.jit
def index_of(key: Value) -> Value:
    """The index of the entry that has this sort key."""
    return (~key & _MAX_INDEX).to(tl.int32)


@triton.jit
def mass_above(
    row: Value, length: Value, pivot: Value, row_max: Value, inv_temperature: Value,
    BLOCK: constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """The softmax numerators' sum from `pivot` up, or with no `row_max` the count of entries.

    Also returns the nearest sort keys that occur at or above the pivot, and below it.
    """
    mass = tl.zeros((BLOCK,), tl.float32)
    above = tl.full((BLOCK,), KEY_BOUND, tl.int64)
    below = tl.full((BLOCK,), -KEY_BOUND, tl.int64)
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        value = tl.load(row + index, index < length, 0)
        key = sort_key(value, index)
        is_kept = (index < length) & (key >= pivot)
        if row_max is None:
            mass += is_kept.to(tl.float32)
        else:
            mass += tl.where(is_kept, tl.exp((value - row_max) * inv_temperature), 0)
        above = tl.where(is_kept, tl.minimum(above, key), above)
        below = tl.where((index < length) & (key < pivot), tl.maximum(below, key), below)
    return tl.sum(mass, 0), tl.min(above, 0), tl.max(below, 0)


@triton.jit
def find_threshold(
    row: Value, length: Value, low: Value, min_mass: Value, row_max: Value, inv_temperature: Value,
    BLOCK: constexpr,
) -> Value:  # fmt: skip
    """The highest sort key, from `low` up, that keeps at least `min_mass` of the row.

    Each bound jumps to a key that occurs, so the bisection takes about a dozen passes.
    """
    high = tl.full((), KEY_BOUND, tl.int64)
    while low < high:
        pivot = high - (high - low) // 2
        mass, above, below = mass_above(row, length, pivot, row_max, inv_temperature, BLOCK)
        low = tl.where(mass >= min_mass, above, low)
        high = tl.where(mass >= min_mass, high, below)
    return low


@triton.jit(do_not_specialize=["first_row", "length", "stride", "k"])
def topk_indices(
    values: Value, out: Value, row_indices: Value, positions: Value,
    first_row: Value, length: Value, stride: Value, k: Value, BLOCK: constexpr,
) -> None:  # fmt: skip
    """The indices of a row's `k` largest values, in ascending order of index.

    With `row_indices` it reads those rows whole. With `positions` it reads each row up to its own.
    """
    program = tl.program_id(0).to(tl.int64)
    if positions is None:
        row = values + tl.load(row_indices + program).to(tl.int64) * stride
    else:
        row = values + program * stride
        length = tl.load(positions + first_row + program) + 1
    threshold = tl.full((), -KEY_BOUND, tl.int64)
    if length > k:
        threshold = find_threshold(row, length, threshold, k, None, None, BLOCK)
    num_found = 0
    for start in range(0, length, BLOCK):
        index = start + tl.arange(0, BLOCK)
        value = tl.load(row + index, index < length, 0)
        kept = ((index < length) & (sort_key(value, index) >= threshold)).to(tl.int32)
        slot = num_found + tl.cumsum(kept, 0) - 1
        tl.store(out + (first_row + program) * k + slot, index, kept > 0)
        num_found += tl.sum(kept, 0)
