"""The format of one file. docs/store.md describes it."""

import ctypes
import struct

from blake3 import blake3

from stoker.store.line import Bytes

VERSION = 1
PAGE = 4096  # Files are whole pages, as direct I/O needs.

_MAGIC = b"STOKERKV"
_SEAL = struct.Struct("<8sQ32s")  # Magic, version, and a checksum of all that follows.
_LABEL = struct.Struct("<32sQ")  # Name, and the payload's length.
_HEADER = _SEAL.size + _LABEL.size


class Corrupt(Exception):
    """Completes "The entry ..."."""


def file_size(payload: int) -> int:
    return -(-(_HEADER + payload) // PAGE) * PAGE


def buffer(count: int) -> memoryview:
    """Zeroed, and aligned for direct I/O. The heap reuses pages, where a mapping would fault."""
    room = bytearray(count + PAGE)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(room)) % PAGE
    return memoryview(room)[start : start + count]


def encode(name: bytes, payload: Bytes) -> memoryview:
    data = buffer(file_size(len(payload)))
    _LABEL.pack_into(data, _SEAL.size, name, len(payload))
    data[_HEADER : _HEADER + len(payload)] = payload
    _SEAL.pack_into(data, 0, _MAGIC, VERSION, blake3(data[_SEAL.size :]).digest())
    return data


def decode(name: bytes, data: memoryview) -> memoryview:
    if len(data) < PAGE:
        raise Corrupt("is cut short")
    magic, version, checksum = _SEAL.unpack_from(data)
    stored_name, length = _LABEL.unpack_from(data, _SEAL.size)
    if (magic, version) != (_MAGIC, VERSION):
        raise Corrupt("has a damaged header")
    if len(data) != file_size(length):
        raise Corrupt("has the wrong length")
    if blake3(data[_SEAL.size :]).digest() != checksum:
        raise Corrupt("fails its checksum")
    if stored_name != name:
        raise Corrupt("belongs under another name")
    return data[_HEADER : _HEADER + length]
