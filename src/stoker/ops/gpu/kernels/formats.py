"""Reading and writing what a cache or a matrix holds. Bytes are e4m3, which sm_80 lacks."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value


@triton.jit
def widen(x: Value, DTYPE: constexpr) -> Value:
    if x.dtype == tl.uint8:
        code = x.to(tl.uint16)
        size = code & 127
        # As a half it has an exponent that is too low by 8, subnormal or not.
        bits = tl.where(size == 127, 0x7E00, size << 7 | (code & 128) << 8).to(tl.uint16)
        wide = bits.to(tl.float16, bitcast=True) * 256
    elif x.dtype == tl.float8e4nv:
        wide = x.to(tl.float16)
    else:
        wide = x
    return wide.to(DTYPE)


@triton.jit
def narrow(x: Value, DTYPE: constexpr) -> Value:
    """From float32, to the nearest and ties to even. e4m3 saturates."""
    if DTYPE == tl.uint8:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
        # At 2^14 a float's last place is e4m3's smallest step.
        small = (size + 16384.0).to(tl.int32, bitcast=True) & 15
        code = tl.where(x != x, 127, tl.where(size < 0.015625, small, normal))
        stored = (code | x.to(tl.int32, bitcast=True) >> 24 & 128).to(tl.uint8)
    else:
        stored = x.to(DTYPE)
    return stored
