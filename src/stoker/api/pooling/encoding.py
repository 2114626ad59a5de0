"""Writes a pooling model's float32 outputs as JSON numbers, or as bytes of a chosen type."""

import sys
from typing import Any, Literal, NamedTuple

import numpy as np
import orjson
from msgspec import Raw
from numpy.typing import NDArray

from stoker.ipc.engine_messages import Array

EmbedDtype = Literal["float32", "float16", "bfloat16", "fp8_e4m3", "fp8_e5m2"]
Endianness = Literal["native", "big", "little"]


class _FloatFormat(NamedTuple):
    """A binary floating-point format that is narrower than float32."""

    num_bytes: int
    mantissa_bits: int
    exponent_bias: int
    largest_code: int  # The bits of its largest finite value.


_NARROW_FORMATS: dict[EmbedDtype, _FloatFormat] = {
    "float16": _FloatFormat(2, 10, 15, 0x7BFF),
    "bfloat16": _FloatFormat(2, 7, 127, 0x7F7F),
    "fp8_e4m3": _FloatFormat(1, 3, 7, 0x7E),
    "fp8_e5m2": _FloatFormat(1, 2, 15, 0x7B),
}


def to_numpy(output: Array) -> NDArray[np.float32]:
    return np.ndarray(output.shape, np.float32, output.data)


def encode_floats(output: Array) -> Raw:
    """A JSON list, with each value in the fewest digits that give the same float32.

    Python's floats are doubles, which take twice the digits and several times as long.
    """
    return Raw(orjson.dumps(to_numpy(output), option=orjson.OPT_SERIALIZE_NUMPY))


def encode_float(value: float) -> Raw:
    """One number, as `encode_floats` writes it."""
    return Raw(orjson.dumps(np.float32(value), option=orjson.OPT_SERIALIZE_NUMPY))


def encode_bytes(output: Array, dtype: EmbedDtype, endianness: Endianness) -> bytes:
    """The values end to end, in this type and byte order."""
    is_swapped = endianness not in ("native", sys.byteorder)
    if dtype == "float32" and not is_swapped:
        return output.data
    values: NDArray[Any] = to_numpy(output)
    if dtype != "float32":
        values = _narrow(values, _NARROW_FORMATS[dtype])
    return (values.byteswap() if is_swapped else values).tobytes()


def _narrow(values: NDArray[np.float32], target: _FloatFormat) -> NDArray[Any]:
    """The bits of the nearest finite values, with ties to even. NumPy has only one such format."""
    magnitudes = np.abs(values).astype(np.float64)
    smallest_exponent = 1 - target.exponent_bias
    exponents = np.frexp(np.maximum(magnitudes, 2.0**smallest_exponent))[1] - 1
    # A significand that rounds up to 2 carries into the exponent.
    significands = np.rint(np.ldexp(magnitudes, target.mantissa_bits - exponents)).astype(np.int32)
    codes = ((exponents - smallest_exponent) << target.mantissa_bits) + significands
    signs = np.signbit(values).astype(np.int32) << (8 * target.num_bytes - 1)
    return np.asarray(np.minimum(codes, target.largest_code) | signs, f"u{target.num_bytes}")
