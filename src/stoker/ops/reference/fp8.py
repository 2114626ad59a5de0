"""The FP8 KV cache's format: e4m3 values, with a scale for each key and value of a token's head.

A scale is a power of two, stored as its biased exponent (E8M0), so that scaling rounds nothing. It
depends on the token alone, so it needs no calibration and does not depend on the batch.
"""

import torch
from torch import Tensor

EXPONENT_BIAS = 127
# Within these exponents, every scaled e4m3 value is a finite, normal bfloat16.
MIN_EXPONENT, MAX_EXPONENT = EXPONENT_BIAS - 117, EXPONENT_BIAS + 119
# The largest magnitude is scaled into [2**7, 2**8), the highest full binade of e4m3.
TOP_BINADE = 7


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the e4m3 values, and the exponents of their scales: one for each last dimension."""
    x = x.float()
    max_exponent = (x.view(torch.int32) & 0x7FFFFFFF).amax(-1) >> 23
    exponents = (max_exponent - TOP_BINADE).clamp(MIN_EXPONENT, MAX_EXPONENT)
    scaled = x / _scales(exponents)
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn), exponents.to(torch.uint8)


def dequantize(values: Tensor, exponents: Tensor) -> Tensor:
    return values.float() * _scales(exponents)


def _scales(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)[..., None]
