"""The file format of one entry: a header, the payload and padding. docs/store.md specifies it."""

import ctypes
import struct

from blake3 import blake3

from stoker.intmath import round_up
from stoker.kv_store.bulk_channel import Bytes

VERSION = 1
PAGE_BYTES = 4096  # Files are whole pages, as direct I/O needs.

_MAGIC = b"STOKERKV"
_PREAMBLE = struct.Struct("<8sQ32s")  # The magic, the version, and a checksum of all that follows.
_METADATA = struct.Struct("<32sQ")  # The key, and the payload's length.
_HEADER_BYTES = _PREAMBLE.size + _METADATA.size


class CorruptEntry(Exception):
    """An entry has failed a check. The message completes the sentence "The entry ..."."""


def file_size(payload_bytes: int) -> int:
    return round_up(_HEADER_BYTES + payload_bytes, PAGE_BYTES)


def aligned_buffer(num_bytes: int) -> memoryview:
    """Allocate zeroed memory that is aligned for direct I/O.

    It comes from the heap, which reuses pages, where each new mapping would cause page faults.
    """
    allocation = bytearray(num_bytes + PAGE_BYTES)
    address = ctypes.addressof(ctypes.c_char.from_buffer(allocation))
    start = round_up(address, PAGE_BYTES) - address
    return memoryview(allocation)[start : start + num_bytes]


def encode(key: bytes, payload: Bytes) -> memoryview:
    """Build the content of an entry's file."""
    data = aligned_buffer(file_size(len(payload)))
    _METADATA.pack_into(data, _PREAMBLE.size, key, len(payload))
    data[_HEADER_BYTES : _HEADER_BYTES + len(payload)] = payload
    _PREAMBLE.pack_into(data, 0, _MAGIC, VERSION, blake3(data[_PREAMBLE.size :]).digest())
    return data


def decode(key: bytes, data: memoryview) -> memoryview:
    """Check the content of an entry's file, and return its payload. Raises CorruptEntry."""
    if len(data) < PAGE_BYTES:
        raise CorruptEntry("is cut short")
    magic, version, checksum = _PREAMBLE.unpack_from(data)
    stored_key, payload_bytes = _METADATA.unpack_from(data, _PREAMBLE.size)
    if (magic, version) != (_MAGIC, VERSION):
        raise CorruptEntry("has a damaged header")
    if len(data) != file_size(payload_bytes):
        raise CorruptEntry("has the wrong length")
    if blake3(data[_PREAMBLE.size :]).digest() != checksum:
        raise CorruptEntry("fails its checksum")
    if stored_key != key:
        raise CorruptEntry("belongs under another name")
    return data[_HEADER_BYTES : _HEADER_BYTES + payload_bytes]
