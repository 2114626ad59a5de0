"""What the CPU operations share: the dispatcher, memory, and checks of the kernels' arguments."""

import ctypes
import mmap
import weakref
from collections.abc import Callable

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from stoker import system
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops import _kernels
from stoker.ops.interface.base import BaseOps

NO_VIEW = (0, 0, 0, 0)  # What the kernels take for an optional matrix that is absent.


class _BufferCache:
    """A caching allocator for activations, which never returns memory to the system.

    Captured steps can therefore keep their addresses, and a page faults only once.
    """

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def new(self, rows: int, width: int) -> Tensor:
        count = rows * width
        fitting = [i for i, buffer in enumerate(self._free) if len(buffer) >= count]
        if fitting:
            buffer = self._free.pop(min(fitting, key=lambda i: len(self._free[i])))
        else:
            memory = mmap.mmap(-1, 4 << count.bit_length(), flags=mmap.MAP_PRIVATE)
            buffer = np.frombuffer(memory, np.float32)
        # The tensor and all its views keep this array alive.
        lease = buffer[:count].reshape(rows, width)
        weakref.finalize(lease, self._free.append, buffer)
        return torch.from_numpy(lease)


class CpuBase(BaseOps):
    """The CPU back end's life cycle, and capture and replay of its native calls."""

    numerics_version = _kernels.NUMERICS_VERSION
    uses_torch_kernels = False

    def __init__(self, isa: str, threads: int) -> None:
        self.description = f"{isa} kernels on {threads} {'thread' if threads == 1 else 'threads'}"
        name = f"emulated {isa}" if _kernels.EMULATED else isa
        self.numerics = f"{name} libm {libm_digest()}"
        self.num_threads = threads
        # Whether a matmul with bfloat16 weights rounds its input to that too.
        self.multiplies_in_bfloat16 = isa in ("amx", "avx512_bf16", "neon_bf16")
        self._isa = isa
        self._dispatcher = _kernels.Dispatcher(isa, threads, 0)
        self._buffers = _BufferCache()
        self._memory: list[mmap.mmap] = []

    def finalize_weights(self) -> None:
        self._dispatcher = _kernels.Dispatcher(self._isa, 1, 0)
        for memory in self._memory:
            system.make_read_only(memory)

    def release_weights(self) -> None:
        self._memory.clear()
        self._dispatcher = _kernels.Dispatcher(self._isa, self.num_threads, 0)

    def start(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat  # Kept alive, since the kernels hold its counter's address.
        self._dispatcher = _kernels.Dispatcher(
            self._isa, self.num_threads, heartbeat.progress_address
        )

    def capture(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        graph = _kernels.Graph()
        self._dispatcher.capture(graph)
        try:
            result = step()
        finally:
            self._dispatcher.capture(None)
        # The alias does not own the buffer, or every graph would keep one to itself.
        memory = (ctypes.c_float * result.numel()).from_address(float_ptr(result))
        alias = torch.frombuffer(memory, dtype=torch.float32).view(result.shape)

        def replay() -> Tensor:
            self._dispatcher.replay(graph)
            return alias

        return result, replay

    def _reserve(self, num_bytes: int) -> int:
        """Map anonymous memory that lives as long as this back end, and return its address."""
        self._memory.append(system.reserve_memory(num_bytes))
        return system.address_of(self._memory[-1])


def libm_digest() -> str:
    """A digest that is equal for two C libraries whose exp, log, sin and cos round alike."""
    return blake3(_kernels.libm_samples()).hexdigest(8)


def require(condition: bool, problem: str) -> None:
    """Check a kernel's precondition. The C++ trusts its arguments, so a mistake must stop here."""
    if not condition:
        raise ValueError(f"The CPU kernels were given {problem}.")


def matrix_view(x: Tensor) -> tuple[int, int, int, int]:
    """A float32 matrix as the kernels take it: address, rows, width and row stride."""
    rows, width = x.shape
    stride, column_stride = x.stride()
    require(
        x.dtype is torch.float32 and (column_stride == 1 or width == 1),
        "rows that are not contiguous float32",
    )
    return x.data_ptr(), rows, width, stride


def float_ptr(x: Tensor) -> int:
    require(x.dtype is torch.float32 and x.is_contiguous(), "values that are not float32")
    return x.data_ptr()


def int_ptr(x: Tensor) -> int:
    require(x.dtype is torch.int32 and x.is_contiguous(), "indices that are not int32")
    return x.data_ptr()
