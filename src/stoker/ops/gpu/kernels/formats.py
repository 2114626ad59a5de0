"""Reading and writing what a cache or a matrix holds. Bytes are e4m3, which sm_80 lacks."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.reference import fp8

BIAS, TOP_BINADE = constexpr(fp8.BIAS), constexpr(fp8.TOP_BINADE)
LEAST_EXPONENT, MOST_EXPONENT = constexpr(fp8.LEAST_EXPONENT), constexpr(fp8.MOST_EXPONENT)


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
def quantize(x: Value, ACTIVATIONS: constexpr) -> tuple[Value, Value]:
    """Rows of float32 as e4m3, and the exponent of each row's scale, as in reference/fp8.py."""
    least = LEAST_EXPONENT
    if ACTIVATIONS == tl.float16:
        # Scales are applied in this type, so neither they nor a rounded value may leave its range.
        least = BIAS - 24
        x = tl.where(tl.abs(x) > 61440.0, tl.where(x < 0, -61440.0, 61440.0), x)
    largest = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True) >> 23
    exponents = tl.minimum(tl.maximum(largest - TOP_BINADE, least), MOST_EXPONENT)
    return _to_e4m3(x * scale_of(-exponents + 2 * BIAS)), exponents.to(tl.uint8)


@triton.jit
def scale_of(exponents: Value) -> Value:
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _to_e4m3(x: Value) -> Value:
    """From float32, to the nearest and ties to even. It saturates."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
    # At 2^14 a float's last place is e4m3's smallest step.
    small = (size + 16384.0).to(tl.int32, bitcast=True) & 15
    code = tl.where(x != x, 127, tl.where(size < 0.015625, small, normal))
    return (code | x.to(tl.int32, bitcast=True) >> 24 & 128).to(tl.uint8)
