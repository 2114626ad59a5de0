"""LoRA's two grouped matmuls, on the layout of reference/lora.py.

Slot s has the rows `sorted_rows[slot_offsets[s] : slot_offsets[s + 1]]`, and a program takes one
tile of them. The shrink's splits are stored apart and added in order, with no atomics.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value


@triton.jit
def lora_shrink(
    x: Value, a: Value, ranks: Value, low_rank: Value, sorted_rows: Value, slot_offsets: Value,
    K: Value, split_size: Value, x_stride: Value, vocab_start: Value,
    NUM_SLOTS: constexpr, NUM_PARTS: constexpr, NUM_SPLITS: constexpr, MAX_RANK: constexpr,
    BLOCK_S: constexpr, BLOCK_M: constexpr, BLOCK_R: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    """One split of `x @ A.T`. With a `vocab_start`, `x` has token ids, which select A's columns."""
    slot, row, row_mask = _find_rows(sorted_rows, slot_offsets, NUM_SLOTS, BLOCK_S, BLOCK_M)
    split, part = tl.program_id(1) % NUM_SPLITS, tl.program_id(2)
    first_rank = tl.program_id(1) // NUM_SPLITS * BLOCK_R
    rank = tl.load(ranks + slot * NUM_PARTS + part, slot < NUM_SLOTS, 0)
    if first_rank >= rank:
        return
    r = first_rank + tl.arange(0, BLOCK_R)[None, :]
    a_rows = a + ((slot * NUM_PARTS + part) * MAX_RANK + r) * K
    if vocab_start is None:
        acc = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for k_start in range(split * split_size, tl.minimum(K, (split + 1) * split_size), BLOCK_K):
            k = k_start + tl.arange(0, BLOCK_K)
            inputs = tl.load(x + row * x_stride + k[None, :], row_mask & (k < K)[None, :], 0)
            weights = tl.load(a_rows + k[:, None], (k < K)[:, None] & (r < rank), 0)
            acc = tl.dot(inputs.to(weights.dtype), weights, acc, "ieee")
    else:
        token = tl.load(x + row, row_mask, -1) - vocab_start
        acc = tl.load(a_rows + token, (token >= 0) & (token < K) & (r < rank), 0).to(tl.float32)
    start = ((row * NUM_PARTS + part) * NUM_SPLITS + split) * MAX_RANK
    tl.store(low_rank + start + r, acc, row_mask & (r < rank))


@triton.jit
def lora_expand(
    low_rank: Value, b: Value, ranks: Value, scalings: Value, part_offsets: Value, out: Value,
    sorted_rows: Value, slot_offsets: Value, N: Value, out_stride: Value,
    NUM_SLOTS: constexpr, NUM_PARTS: constexpr, NUM_SPLITS: constexpr, MAX_RANK: constexpr,
    BLOCK_S: constexpr, BLOCK_M: constexpr, BLOCK_R: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Adds one tile of `scaling * low_rank @ B.T` to `out`."""
    slot, row, row_mask = _find_rows(sorted_rows, slot_offsets, NUM_SLOTS, BLOCK_S, BLOCK_M)
    part = tl.program_id(2)
    rank = tl.load(ranks + slot * NUM_PARTS + part, slot < NUM_SLOTS, 0)
    first = tl.load(part_offsets + part) + tl.program_id(1) * BLOCK_N
    stop = tl.load(part_offsets + part + 1)
    if (rank == 0) | (first >= stop):
        return
    n = first + tl.arange(0, BLOCK_N)[None, :]
    splits = low_rank + (row * NUM_PARTS + part) * NUM_SPLITS * MAX_RANK
    b_rows = b + (slot * N + n) * MAX_RANK
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first_rank in range(0, rank, BLOCK_R):
        r = first_rank + tl.arange(0, BLOCK_R)
        inputs = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
        for split in tl.static_range(NUM_SPLITS):
            pointers = splits + split * MAX_RANK + r[None, :]
            inputs += tl.load(pointers, row_mask & (r < rank)[None, :], 0)
        weights = tl.load(b_rows + r[:, None], (r < rank)[:, None] & (n < stop), 0)
        acc = tl.dot(inputs.to(weights.dtype), weights, acc, "ieee")
    pointers, mask = out + row * out_stride + n, row_mask & (n < stop)
    result = tl.load(pointers, mask).to(tl.float32) + acc * tl.load(
        scalings + slot * NUM_PARTS + part
    )
    tl.store(pointers, result.to(out.dtype.element_ty), mask)


@triton.jit
def _find_rows(
    sorted_rows: Value, slot_offsets: Value,
    NUM_SLOTS: constexpr, BLOCK_S: constexpr, BLOCK_M: constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """This program's slot, its rows as a column, and their mask. Spare ones get no valid slot."""
    each = tl.arange(0, BLOCK_S)
    starts = tl.load(slot_offsets + each, each < NUM_SLOTS, 0)
    stops = tl.load(slot_offsets + each + 1, each < NUM_SLOTS, 0)
    num_tiles = tl.cdiv(stops - starts, BLOCK_M)
    tile = tl.program_id(0) - (tl.cumsum(num_tiles, 0) - num_tiles)  # Counted within each slot.
    slot = tl.sum((tile >= num_tiles).to(tl.int64), 0)
    first = tl.sum(tl.where(each == slot, starts + tile * BLOCK_M, 0), 0)
    index = first + tl.arange(0, BLOCK_M)[:, None]
    mask = index < tl.sum(tl.where(each == slot, stops, 0), 0)
    return slot, tl.load(sorted_rows + index, mask, 0).to(tl.int64), mask
