"""A text encoder's attention over packed sequences, and the reduction of their rows.

Tiles lie at fixed positions within a sequence and never span two, so the batch changes no bit.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.attention import LOG2_E, find_sequence, online_softmax


@triton.jit(do_not_specialize=["num_seqs"])
def encoder_attention(
    q: Value, k: Value, v: Value, relative_bias: Value, out: Value, query_start_loc: Value,
    num_seqs: Value, q_stride: Value, k_stride: Value, v_stride: Value, scale: Value,
    NUM_HEADS: constexpr, HEAD_DIM: constexpr, WINDOW: constexpr, REACH: constexpr,
    BLOCK_D: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Attention of one tile of a sequence's queries, for one head, over that sequence's keys.

    `relative_bias` is None, or has 2 * REACH + 1 columns for each head.
    """
    tile, head = tl.program_id(0), tl.program_id(1)
    seq = find_sequence(query_start_loc, num_seqs, tile, 1, BLOCK_M)
    seq_start = tl.load(query_start_loc + seq)
    length = tl.load(query_start_loc + seq + 1) - seq_start
    first_row = (tile - seq_start // BLOCK_M - seq) * BLOCK_M
    if first_row >= length:
        return
    m, d = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    token, column = (seq_start + m).to(tl.int64), head * HEAD_DIM + d
    query_mask = (m < length)[:, None] & (d < HEAD_DIM)
    queries = tl.load(q + token[:, None] * q_stride + column, query_mask, 0)
    key_start, key_end = 0, length
    if WINDOW:
        key_start = tl.maximum(first_row - WINDOW, 0) // BLOCK_N * BLOCK_N
        key_end = tl.minimum(first_row + BLOCK_M + WINDOW, length)

    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for tile_start in range(key_start, key_end, BLOCK_N):
        n = tile_start + tl.arange(0, BLOCK_N)
        key_token = (seq_start + n).to(tl.int64)[:, None]
        mask = (n < key_end)[:, None] & (d < HEAD_DIM)
        keys = tl.load(k + key_token * k_stride + column, mask, 0)
        values = tl.load(v + key_token * v_stride + column, mask, 0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        distance = n[None, :] - m[:, None]
        if relative_bias is not None:
            clamped = tl.minimum(tl.maximum(distance, -REACH), REACH)
            scores += tl.load(relative_bias + head * (2 * REACH + 1) + REACH + clamped)
        visible = (n < key_end)[None, :]
        if WINDOW:
            visible = visible & (tl.abs(distance) <= WINDOW)
        scores = tl.where(visible, scores, -float("inf"))
        row_max, row_sum, acc = online_softmax(scores, LOG2_E, values, row_max, row_sum, acc)
    pointers = out + token[:, None] * (NUM_HEADS * HEAD_DIM) + column
    tl.store(pointers, (acc / row_sum[:, None]).to(out.dtype.element_ty), query_mask)


@triton.jit(do_not_specialize_on_alignment=["starts", "stops"])
def reduce_rows(
    x: Value, starts: Value, stops: Value, out: Value, stride: Value,
    REDUCTION: constexpr, WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Reduces BLOCK_N columns of one range of rows."""
    index = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.load(starts + index)
    num_rows = tl.load(stops + index) - start
    NEUTRAL: constexpr = -float("inf") if REDUCTION == "max" else 0.0
    acc = tl.full((BLOCK_M, BLOCK_N), NEUTRAL, tl.float32)
    for tile_start in range(0, num_rows, BLOCK_M):
        m = tile_start + tl.arange(0, BLOCK_M)[:, None]
        pointers = x + (start + m).to(tl.int64) * stride + column[None, :]
        mask = (m < num_rows) & (column < WIDTH)[None, :]
        values = tl.load(pointers, mask, NEUTRAL).to(tl.float32)
        if REDUCTION == "max":
            acc = tl.maximum(acc, values, propagate_nan=tl.PropagateNan.ALL)
        elif REDUCTION == "mean":
            acc += values
        else:
            acc += values * (m + 1)
    count = num_rows.to(tl.float32)
    if REDUCTION == "max":  # `tl.max` skips a NaN, which the sum puts back.
        result = tl.max(acc, 0) + tl.sum(tl.where(acc == acc, 0, acc), 0)
    elif REDUCTION == "mean":
        result = tl.sum(acc, 0) / count
    else:
        result = tl.sum(acc, 0) / (count * (count + 1) / 2)
    tl.store(out + index * WIDTH + column, result, column < WIDTH)
