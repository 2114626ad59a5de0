"""Norms, activations and rotations. A program takes a tile of TALL by WIDE, set by the width."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value


@triton.jit(do_not_specialize=["runs"])
def norm(
    x: Value, gain: Value, bias: Value, out: Value, runs: Value, stride: Value, eps: Value,
    PER_ROW: constexpr, SIZE: constexpr, TALL: constexpr, WIDE: constexpr,
) -> None:  # fmt: skip
    """With a bias it is a layer norm."""
    run = tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL)[:, None]
    at = tl.arange(0, WIDE)[None, :]
    live = (run < runs) & (at < SIZE)
    values = tl.load(x + run // PER_ROW * stride + run % PER_ROW * SIZE + at, live, 0)
    values = values.to(tl.float32)
    if bias is not None:
        values = tl.where(live, values - tl.sum(values, 1)[:, None] / SIZE, 0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    values *= tl.load(gain + at, at < SIZE)
    if bias is not None:
        values += tl.load(bias + at, at < SIZE)
    tl.store(out + run * SIZE + at, values.to(out.dtype.element_ty), live)


@triton.jit
def sigmoid(x: Value) -> Value:
    return 1 / (1 + tl.exp(-x))


@triton.jit(do_not_specialize=["rows"])
def activate(
    x: Value, times: Value, out: Value, rows: Value, x_stride: Value, times_stride: Value,
    KIND: constexpr, SPREAD: constexpr, WIDTH: constexpr, TALL: constexpr, WIDE: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL)[:, None]
    at = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    live = (row < rows) & (at < WIDTH)
    if SPREAD:
        values = tl.load(x + row * x_stride, row < rows, 0).to(tl.float32)
    else:
        values = tl.load(x + row * x_stride + at, live, 0).to(tl.float32)
    if KIND == "silu":
        values *= sigmoid(values)
    elif KIND == "gelu":
        values *= sigmoid(1.5957691216057308 * values * (1 + 0.044715 * values * values))
    else:
        values = sigmoid(values)
    if times is not None:
        values *= tl.load(times + row * times_stride + at, live, 0).to(tl.float32)
    tl.store(out + row * WIDTH + at, values.to(out.dtype.element_ty), live)


@triton.jit(do_not_specialize=["heads"])
def rotate(
    x: Value, angles: Value, heads: Value, stride: Value,
    PER_ROW: constexpr, SIZE: constexpr, SKIP: constexpr, PAIRS: constexpr, INTERLEAVED: constexpr,
    TALL: constexpr, WIDE: constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL)[:, None]
    pair = tl.arange(0, WIDE)[None, :]
    live = (head < heads) & (pair < PAIRS)
    row = head // PER_ROW
    cos = tl.load(angles + row * (2 * PAIRS) + pair, live, 0)
    sin = tl.load(angles + row * (2 * PAIRS) + PAIRS + pair, live, 0)
    turned = x + row * stride + head % PER_ROW * SIZE + SKIP
    if INTERLEAVED:
        first, second = turned + 2 * pair, turned + 2 * pair + 1
    else:
        first, second = turned + pair, turned + pair + PAIRS
    a, b = tl.load(first, live, 0).to(tl.float32), tl.load(second, live, 0).to(tl.float32)
    tl.store(first, (a * cos - b * sin).to(x.dtype.element_ty), live)
    tl.store(second, (b * cos + a * sin).to(x.dtype.element_ty), live)
