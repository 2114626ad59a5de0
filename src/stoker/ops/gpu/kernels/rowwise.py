"""Norms, activations and RoPE. A program takes BLOCK_M rows by BLOCK_N columns."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value


@triton.jit(do_not_specialize=["num_vectors"])
def norm(
    x: Value, weight: Value, bias: Value, out: Value, num_vectors: Value, stride: Value, eps: Value,
    VECTORS_PER_ROW: constexpr, SIZE: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """RMSNorm of each vector of SIZE values, a whole row or one head. With a bias, LayerNorm."""
    vector = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    mask = (vector < num_vectors) & (column < SIZE)
    start = vector // VECTORS_PER_ROW * stride + vector % VECTORS_PER_ROW * SIZE
    values = tl.load(x + start + column, mask, 0).to(tl.float32)
    if bias is not None:
        values = tl.where(mask, values - tl.sum(values, 1)[:, None] / SIZE, 0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    values *= tl.load(weight + column, column < SIZE)
    if bias is not None:
        values += tl.load(bias + column, column < SIZE)
    tl.store(out + vector * SIZE + column, values.to(out.dtype.element_ty), mask)


@triton.jit
def sigmoid(x: Value) -> Value:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: Value) -> Value:
    """Near 0, where 1 - exp(-2x) would cancel, this is a Padé approximant."""
    square, decayed = x * x, tl.exp(-2 * tl.abs(x))
    is_small = square < 0.5
    numerator = tl.where(x < 0, decayed - 1, 1 - decayed)
    numerator = tl.where(is_small, x * (945 + square * (105 + square)), numerator)
    return numerator / tl.where(is_small, 945 + square * (420 + 15 * square), 1 + decayed)


@triton.jit(do_not_specialize=["num_rows"])
def act_and_mul(
    x: Value, multiplier: Value, out: Value, num_rows: Value, x_stride: Value,
    multiplier_stride: Value, ACTIVATION: constexpr, BROADCAST: constexpr,
    WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """The activation of `x`, times any `multiplier`. With BROADCAST, `x` has one column."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (row < num_rows) & (column < WIDTH)
    if BROADCAST:
        values = tl.load(x + row * x_stride, row < num_rows, 0).to(tl.float32)
    else:
        values = tl.load(x + row * x_stride + column, mask, 0).to(tl.float32)
    if ACTIVATION == "silu":
        values *= sigmoid(values)
    elif ACTIVATION == "gelu":  # The tanh approximation.
        values *= sigmoid(1.5957691216057308 * values * (1 + 0.044715 * values * values))
    elif ACTIVATION == "gelu_erf":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif ACTIVATION == "relu":
        values = tl.where(values < 0, 0, values)
    elif ACTIVATION == "tanh":
        values = tanh(values)
    else:
        tl.static_assert(ACTIVATION == "sigmoid")
        values = sigmoid(values)
    if multiplier is not None:
        values *= tl.load(multiplier + row * multiplier_stride + column, mask, 0).to(tl.float32)
    tl.store(out + row * WIDTH + column, values.to(out.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["num_vectors"])
def rope(
    x: Value, cos_sin: Value, num_vectors: Value, stride: Value,
    NUM_HEADS: constexpr, HEAD_DIM: constexpr, ROPE_OFFSET: constexpr, NUM_PAIRS: constexpr,
    INTERLEAVED: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Rotates NUM_PAIRS pairs of every token's heads in place, from ROPE_OFFSET in each head."""
    vector = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    pair = tl.arange(0, BLOCK_N)[None, :]
    mask = (vector < num_vectors) & (pair < NUM_PAIRS)
    token = vector // NUM_HEADS
    cos = tl.load(cos_sin + token * (2 * NUM_PAIRS) + pair, mask, 0)
    sin = tl.load(cos_sin + token * (2 * NUM_PAIRS) + NUM_PAIRS + pair, mask, 0)
    start = x + token * stride + vector % NUM_HEADS * HEAD_DIM + ROPE_OFFSET
    if INTERLEAVED:
        first, second = start + 2 * pair, start + 2 * pair + 1
    else:
        first, second = start + pair, start + pair + NUM_PAIRS
    a, b = tl.load(first, mask, 0).to(tl.float32), tl.load(second, mask, 0).to(tl.float32)
    tl.store(first, (a * cos - b * sin).to(x.dtype.element_ty), mask)
    tl.store(second, (b * cos + a * sin).to(x.dtype.element_ty), mask)
