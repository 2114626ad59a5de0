"""Conversions to and from FP8 (e4m3). They also work on plain bytes, since sm_80 has no FP8."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.reference import fp8

_BIAS = constexpr(fp8.EXPONENT_BIAS)
_TOP_BINADE = constexpr(fp8.TOP_BINADE)
_MIN_EXPONENT = constexpr(fp8.MIN_EXPONENT)
_MAX_EXPONENT = constexpr(fp8.MAX_EXPONENT)


@triton.jit
def upcast(x: Value, DTYPE: constexpr) -> Value:
    """Converts stored values to DTYPE. A uint8 is the bit pattern of an e4m3."""
    if x.dtype == tl.uint8:
        code = x.to(tl.uint16)
        magnitude = code & 127
        # Read as float16, these bits have an exponent that is too low by 8, subnormal or not.
        bits = tl.where(magnitude == 127, 0x7E00, magnitude << 7 | (code & 128) << 8)
        result = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256
    elif x.dtype == tl.float8e4nv:
        result = x.to(tl.float16)
    else:
        result = x
    return result.to(DTYPE)


@triton.jit
def quantize_rows(x: Value, ACTIVATION_DTYPE: constexpr) -> tuple[Value, Value]:
    """Rows of float32 as e4m3, and the exponent of each row's scale, as in reference/fp8.py."""
    min_exponent = _MIN_EXPONENT
    if ACTIVATION_DTYPE == tl.float16:
        # Scales are applied in this type, so neither they nor a rounded value may leave its range.
        min_exponent = _BIAS - 24
        x = tl.where(tl.abs(x) > 61440.0, tl.where(x < 0, -61440.0, 61440.0), x)
    amax_exponent = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True) >> 23
    exponents = tl.minimum(tl.maximum(amax_exponent - _TOP_BINADE, min_exponent), _MAX_EXPONENT)
    return _to_e4m3(x * exponent_to_scale(-exponents + 2 * _BIAS)), exponents.to(tl.uint8)


@triton.jit
def exponent_to_scale(exponents: Value) -> Value:
    """The power of two that has this biased float32 exponent."""
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _to_e4m3(x: Value) -> Value:
    """Rounds float32 to the nearest e4m3, with ties to even, and saturates at 448."""
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # At 2^14 a float's last place is e4m3's smallest step.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 15
    code = tl.where(x != x, 127, tl.where(magnitude < 0.015625, subnormal, normal))
    sign = x.to(tl.int32, bitcast=True) >> 24 & 128
    return (code | sign).to(tl.uint8)
