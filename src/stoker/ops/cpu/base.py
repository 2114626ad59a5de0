"""What the operations share: the device, memory, and checks of what the kernels are given."""

import ctypes
import mmap
import weakref
from collections.abc import Callable

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from stoker import system
from stoker.ops import _kernels
from stoker.ops.interface.base import BaseOps
from stoker.pulse import Pulse


class _Buffers:
    """Memory for activations that is reused and never returned.

    Recorded steps can therefore keep their addresses, and no step pays for page faults twice.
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
    numerics_version = _kernels.NUMERICS_VERSION
    uses_torch_kernels = False

    def __init__(self, isa: str, threads: int) -> None:
        self.description = f"{isa} kernels on {threads} thread{'s' * (threads > 1)}"
        name = f"emulated {isa}" if _kernels.EMULATED else isa
        self.numerics = f"{name} libm {libm_digest()}"
        self._isa, self.threads = isa, threads
        self._device = _kernels.Device(isa, threads, 0)
        self._buffers = _Buffers()
        self._memory: list[mmap.mmap] = []

    def seal(self) -> None:
        self._device = _kernels.Device(self._isa, 1, 0)
        for memory in self._memory:
            system.make_read_only(memory)

    def start(self, pulse: Pulse) -> None:
        self._pulse = pulse  # The kernels hold its address.
        self._device = _kernels.Device(self._isa, self.threads, pulse.counter_address)

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        recording = _kernels.Recording()
        self._device.record(recording)
        try:
            result = step()
        finally:
            self._device.record(None)
        # An alias that holds no lease, or every recording would keep a buffer to itself.
        memory = (ctypes.c_float * result.numel()).from_address(floats(result))
        alias = torch.frombuffer(memory, dtype=torch.float32).view(result.shape)

        def replay() -> Tensor:
            self._device.replay(recording)
            return alias

        return result, replay

    def _reserve(self, count: int) -> int:
        self._memory.append(system.reserve(count))
        return system.address_of(self._memory[-1])


def libm_digest() -> str:
    """The same for two C libraries whose exponentials, logarithms and sines agree."""
    return blake3(_kernels.libm_samples()).hexdigest(8)


def require(condition: bool, problem: str) -> None:
    # The kernels trust their arguments, so a model's mistake must stop here.
    if not condition:
        raise ValueError(f"The CPU kernels were given {problem}.")


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def view(x: Tensor) -> tuple[int, int, int, int]:
    (rows, width), (stride, step) = x.shape, x.stride()
    require(
        x.dtype is torch.float32 and (step == 1 or width == 1),
        "rows that are not contiguous float32",
    )
    return x.data_ptr(), rows, width, stride


def floats(x: Tensor) -> int:
    require(x.dtype is torch.float32 and x.is_contiguous(), "values that are not float32")
    return x.data_ptr()


def ints(x: Tensor) -> int:
    require(x.dtype is torch.int32 and x.is_contiguous(), "indices that are not int32")
    return x.data_ptr()
