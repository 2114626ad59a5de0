"""Rows times one matrix, their head's, or their expert's. `reference/storage.py` has the formats.

Quantized weights are decoded in registers, and multiplied in the type of the rows. Each output is
one walk along the inputs.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.formats import widen


@triton.jit(do_not_specialize=["rows", "experts"])
def product(
    x: Value, bias: Value, out: Value, pairs: Value, bounds: Value,
    levels: Value, scales: Value, zeros: Value, order: Value,
    level_step: Value, scale_step: Value, zero_step: Value, order_step: Value,
    rows: Value, outputs: Value, inputs: Value, span: Value, experts: Value,
    x_stride: Value, out_stride: Value, x_step: Value, out_step: Value,
    BITS: constexpr, SHARING: constexpr, COPIES: constexpr, EXPERTS: constexpr, BM: constexpr,
    BN: constexpr, BK: constexpr,
) -> None:  # fmt: skip
    """A `step` leads to the next matrix of the stack, or to the next head of a row.

    Expert e has `pairs[bounds[e] : bounds[e + 1]]`: rows of `out`, COPIES to a row of `x`.
    """
    tile, which = tl.program_id(0), tl.program_id(2).to(tl.int64)
    if pairs is None:
        row = tile.to(tl.int64) * BM + tl.arange(0, BM)
        live = row < rows
    else:
        expert = tl.arange(0, EXPERTS)
        first = tl.load(bounds + expert, expert < experts, 0)
        tiles = tl.cdiv(tl.load(bounds + expert + 1, expert < experts, 0) - first, BM)
        before = tl.cumsum(tiles, 0) <= tile
        which = tl.sum(before.to(tl.int64), 0)
        if which >= experts:
            return
        tile -= tl.sum(tl.where(before, tiles, 0), 0)
        place = tl.load(bounds + which) + tile * BM + tl.arange(0, BM)
        live = place < tl.load(bounds + which + 1)
        row = tl.load(pairs + place, live, 0).to(tl.int64)
    left = x + which * x_step + (row // COPIES * x_stride)[:, None]
    n = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    sums = tl.zeros((BM, BN), tl.float32)
    DTYPE: constexpr = x.dtype.element_ty

    if scales is None:
        right = levels + which * level_step + n.to(tl.int64) * inputs
        for k0 in range(0, inputs, BK):
            k = k0 + tl.arange(0, BK)
            weights = tl.load(right + k[:, None], (k[:, None] < inputs) & (n < outputs), 0)
            sums = tl.dot(_inputs(left, order, k, live, inputs), weights, sums, "ieee")
    else:
        # A block of 32 inputs is this many rows of bytes.
        ROWS: constexpr = 4 * BITS
        i = tl.arange(0, BK // 32 * ROWS)
        ahead = i // ROWS * 32 + i % ROWS
        right = levels + which * level_step + i[:, None] * outputs + n
        scales += which * scale_step
        if zeros is not None:
            zeros += which * zero_step
        if order is not None:
            order += which * order_step
        for k0 in range(0, inputs, BK):
            block = k0 + 32 * tl.arange(0, BK // 32)[:, None]
            held = (block < inputs) & (n < outputs)
            at = block // span * tl.cdiv(outputs, SHARING) + n // SHARING
            scale = _spread(tl.load(scales + at, held, 0).to(tl.float32), ROWS)
            if zeros is None:
                zero = 0.0
            else:
                zero = tl.load(zeros + block // span * outputs + n, held, 0)
                zero = _spread(zero.to(tl.float32), ROWS)
            k = k0 + ahead
            codes = tl.load(right, (k[:, None] < inputs) & (n < outputs), 0.0)
            if BITS == 4:
                low = (((codes & 15).to(tl.float32) - (8 + zero)) * scale).to(DTYPE)
                sums = tl.dot(_inputs(left, order, k, live, inputs), low, sums, "ieee")
                high = (((codes >> 4).to(tl.float32) - (8 + zero)) * scale).to(DTYPE)
                sums = tl.dot(_inputs(left, order, k + 16, live, inputs), high, sums, "ieee")
            else:
                weights = ((widen(codes, tl.float32) - zero) * scale).to(DTYPE)
                sums = tl.dot(_inputs(left, order, k, live, inputs), weights, sums, "ieee")
            right += BK // 32 * ROWS * outputs

    if bias is not None:
        sums += tl.load(bias + n, n < outputs, 0)
    places = out + which * out_step + row[:, None] * out_stride + n
    tl.store(places, sums.to(out.dtype.element_ty), live[:, None] & (n < outputs))


@triton.jit
def _inputs(left: Value, order: Value, k: Value, live: Value, inputs: Value) -> Value:
    column = k if order is None else tl.load(order + k, k < inputs, 0)
    return tl.load(left + column[None, :], live[:, None] & (k < inputs)[None, :], 0)


@triton.jit
def _spread(x: Value, TIMES: constexpr) -> Value:
    """Each row that many times."""
    wide = tl.broadcast_to(x[:, None, :], (x.shape[0], TIMES, x.shape[1]))
    return tl.reshape(wide, (x.shape[0] * TIMES, x.shape[1]))
