"""CUDA's memory handles, straight from the driver.

Torch's own sharing counts references in a named file, which outlives a process that is killed.
"""

import ctypes
from functools import cache

from stoker.errors import WillNotFit
from stoker.logs import size
from stoker.ops.cards.accelerator import Unshared

_PAGE = 2 << 20  # A handle exposes whole pages.
_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


def export(count: int) -> tuple[int, bytes]:
    """New memory in the current context, which lasts as long as this process, and its handle."""
    address, handle = ctypes.c_uint64(), _Handle()
    whole = ctypes.c_size_t(-(-count // _PAGE) * _PAGE)
    if error := _call("cuMemAlloc_v2", ctypes.byref(address), whole):
        raise WillNotFit(f"The GPU did not give {size(count)} for the weights: {error}.")
    if error := _call("cuIpcGetMemHandle", ctypes.byref(handle), address):
        _call("cuMemFree_v2", address)
        raise Unshared(error)
    return address.value, bytes(handle)


def attach(handle: bytes) -> int:
    address, flags = ctypes.c_uint64(), ctypes.c_uint(_LAZY_PEER_ACCESS)
    known = _Handle.from_buffer_copy(handle)
    if error := _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), known, flags):
        raise Unshared(error)
    return address.value


def _call(function: str, *arguments: object) -> str:
    if not (status := getattr(_driver(), function)(*arguments)):
        return ""
    text = ctypes.c_char_p()
    _driver().cuGetErrorString(status, ctypes.byref(text))
    return f"{function}: {text.value.decode() if text.value else f'error {status}'}"


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
