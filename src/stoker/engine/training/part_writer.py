"""Writes tensors that arrive one at a time into a safetensors file: one part of an update."""

import math
from typing import IO

import msgspec

from stoker import system
from stoker.checks import short_repr
from stoker.errors import RequestError, TooLarge
from stoker.ipc.weight_stream import TensorHeader
from stoker.logs import format_bytes

MAX_NAME_CHARACTERS = 512
MAX_DIMENSIONS = 8
_FULL_BYTES = 256 << 20
# The header comes first and is known last, so room is left for it, which the format lets spaces
# fill. An entry takes less than 4 KiB.
_HEADER_BYTES = 64 << 10
_FULL_HEADER_BYTES = 56 << 10

# By torch's name, the name in safetensors and the bytes of an element.
_DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int16": ("I16", 2),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
    "bool": ("BOOL", 1),
}


class PartWriter:
    """Lays out a safetensors file whose data the caller writes.

    The safetensors library needs all tensors at once and copies them twice, whereas a sharded
    trainer frees each tensor when it gathers the next.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._entries: dict[str, bytes] = {}
        self._header_bytes = 0
        self._data_bytes = 0
        file.seek(_HEADER_BYTES)

    @property
    def is_full(self) -> bool:
        return self._data_bytes >= _FULL_BYTES or self._header_bytes >= _FULL_HEADER_BYTES

    def add_tensor(self, header: TensorHeader) -> int:
        """Declare the next tensor, and return how many bytes to write to the file for it."""
        name = short_repr(header.name)
        if len(header.name) > MAX_NAME_CHARACTERS or len(header.shape) > MAX_DIMENSIONS:
            raise RequestError(f"The tensor {name} has too long a name, or too many dimensions.")
        if header.dtype not in _DTYPES:
            raise RequestError(f"The tensor {name} is {short_repr(header.dtype)}, as no weight is.")
        if header.name in self._entries:
            raise RequestError(f"The tensor {name} is given twice.")
        dtype, element_bytes = _DTYPES[header.dtype]
        num_bytes = element_bytes * math.prod(header.shape)
        if num_bytes >= _FULL_BYTES:  # For smaller ones, the check of each part is enough.
            require_free_memory(f"The tensor {name}", num_bytes)
        offsets = [self._data_bytes, self._data_bytes + num_bytes]
        entry = {"dtype": dtype, "shape": header.shape, "data_offsets": offsets}
        self._entries[header.name] = encoded = msgspec.json.encode(entry)
        self._header_bytes += len(msgspec.json.encode(header.name)) + len(encoded) + len(":,")
        self._data_bytes += num_bytes
        return num_bytes

    def write_header(self) -> None:
        """Complete the file."""
        header = {name: msgspec.Raw(entry) for name, entry in self._entries.items()}
        length = _HEADER_BYTES - 8
        self._file.seek(0)
        self._file.write(length.to_bytes(8, "little") + msgspec.json.encode(header).ljust(length))


def require_free_memory(subject: str, num_bytes: int) -> None:
    """Raise `TooLarge` unless the machine has the memory in which a part is kept."""
    free_bytes = system.available_memory()
    if num_bytes > free_bytes:
        free = format_bytes(free_bytes)
        raise TooLarge(f"{subject} takes {num_bytes:,} bytes, and the free memory is {free}.")
