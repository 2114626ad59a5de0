"""CUDA IPC: sharing device memory between processes, through the driver API.

Torch's own sharing counts references in a named file, which outlives a process that is killed.
"""

import ctypes
from functools import cache

from stoker.errors import WillNotFit
from stoker.intmath import round_up
from stoker.logs import format_bytes
from stoker.ops.devices.accelerator import IpcUnavailable

_PAGE_BYTES = 2 << 20  # A handle exposes whole pages.
_LAZY_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    """The driver's CUipcMemHandle."""

    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


def allocate_exported(num_bytes: int) -> tuple[int, bytes]:
    """Allocates memory that lasts as long as this process. Returns its address and IPC handle."""
    address, handle = ctypes.c_uint64(), _Handle()
    padded = ctypes.c_size_t(round_up(num_bytes, _PAGE_BYTES))
    if error := _call("cuMemAlloc_v2", ctypes.byref(address), padded):
        raise WillNotFit(
            f"The GPU did not give {format_bytes(num_bytes)} for the weights or the KV cache: "
            f"{error}."
        )
    if error := _call("cuIpcGetMemHandle", ctypes.byref(handle), address):
        _call("cuMemFree_v2", address)
        raise IpcUnavailable(error)
    return address.value, bytes(handle)


def open_handle(handle: bytes) -> int:
    """Maps the memory that another process exported, and returns its address."""
    address, flags = ctypes.c_uint64(), ctypes.c_uint(_LAZY_PEER_ACCESS)
    ipc_handle = _Handle.from_buffer_copy(handle)
    if error := _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), ipc_handle, flags):
        raise IpcUnavailable(error)
    return address.value


def _call(function: str, *arguments: object) -> str:
    """Calls a driver function. Returns its error message, or "" on success."""
    if not (status := getattr(_driver(), function)(*arguments)):
        return ""
    text = ctypes.c_char_p()
    _driver().cuGetErrorString(status, ctypes.byref(text))
    return f"{function}: {text.value.decode() if text.value else f'error {status}'}"


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
