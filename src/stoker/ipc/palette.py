"""Stores an array with few distinct values as indices into a palette, without loss.

Normalized pixels are float32 but have only 256 values in each channel, and a mask is int64 but has
two. Requests hold them until they finish, so the smaller form lets several times as many fit.
"""

import numpy as np
from numpy.typing import NDArray

from stoker.ipc.engine_messages import Array

_SUFFIX = ":palette"
_MIN_VALUES = 1 << 12
_CHUNK_VALUES = 1 << 16  # Each is searched for at once, with an int64 result for every value.


def pack_arrays(arrays: dict[str, NDArray[np.generic]]) -> dict[str, Array]:
    """Convert arrays for a message. One with a palette becomes two."""
    packed = {}
    for name, values in arrays.items():
        bits = np.ravel(values).view(f"u{values.itemsize}")  # So that NaN and -0.0 survive.
        if values.size < _MIN_VALUES or (palette := _find_palette(bits)) is None:
            packed[name] = _to_array(values)
            continue
        indices = np.empty(len(bits), np.min_scalar_type(len(palette) - 1))
        for start in range(0, len(bits), _CHUNK_VALUES):
            chunk = slice(start, start + _CHUNK_VALUES)
            indices[chunk] = palette.searchsorted(bits[chunk])
        packed[name] = _to_array(indices.reshape(values.shape))
        packed[name + _SUFFIX] = _to_array(palette.view(values.dtype))
    return packed


def unpack_arrays(packed: dict[str, Array]) -> dict[str, NDArray[np.generic]]:
    """The arrays that `pack_arrays` was given."""
    stored = {
        name: np.frombuffer(array.data, array.dtype).reshape(array.shape)
        for name, array in packed.items()
    }
    return {
        name: stored[name + _SUFFIX][values] if name + _SUFFIX in stored else values.copy()
        for name, values in stored.items()
        if not name.endswith(_SUFFIX)
    }


def _find_palette(bits: NDArray[np.generic]) -> NDArray[np.generic] | None:
    """The distinct values in ascending order, or None if their indices would be no smaller."""
    ordered = np.sort(bits)
    palette = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    index_bytes = np.min_scalar_type(len(palette) - 1).itemsize
    return palette if len(bits) * index_bytes + palette.nbytes < bits.nbytes else None


def _to_array(values: NDArray[np.generic]) -> Array:
    return Array(values.dtype.name, values.shape, values.tobytes())
