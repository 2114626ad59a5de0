"""What the GPU operations share: launching Triton kernels, and capturing a step's CUDA graph."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from stoker.config import Dtype
from stoker.intmath import ceil_div
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops.gpu.interpreter import configure_interpreter
from stoker.ops.interface import Device
from stoker.ops.reference.base import TORCH_DTYPES, ReferenceBase

# Compute capabilities.
ADA = 89
HOPPER = 90

MAX_REGISTERS = 255  # Without `maxnreg`, ptxas spills to stay at a rounder number.
COMPILE_TIMEOUT_SECONDS = 300  # For one kernel.
ELEMENTWISE_BLOCK = 1024  # Values for one program of a memory-bound kernel.
COMPILE_OPTIONS = {"enable_fp_fusion": True}  # Triton's default differs between versions.


class GpuBase(ReferenceBase):
    """The base of the GPU's operation classes."""

    def __init__(self, device: Device, *, invariant: bool) -> None:
        super().__init__(1, device)
        self.batch_invariant = invariant
        self.pads_batches = device.supports_graphs
        self.description = f"{device.torch_device} ({device.name}) with Triton kernels"
        if triton.knobs.runtime.interpret:
            self.description = "Triton's interpreter (very slow, for testing)"
            configure_interpreter()
        if invariant:
            self.description += ", batch-invariant"
        self.numerics = f"triton {triton.__version__} {device.name} {invariant}"
        self._compiling = ExitStack()

    def activation_dtype(self, dtype: Dtype) -> torch.dtype:
        return TORCH_DTYPES[dtype]

    def start(self, heartbeat: Heartbeat) -> None:
        """Also keeps the heartbeat going during a JIT compile, which would look like a hang."""
        super().start(heartbeat)

        def before_compile(**_: object) -> None:
            self._compiling.enter_context(heartbeat.keep_alive(COMPILE_TIMEOUT_SECONDS))

        triton.knobs.runtime.jit_cache_hook = before_compile

    def capture(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Runs `step` and captures its CUDA graph. If that runs out of memory, it stays eager."""
        result = step()  # The warm-up run compiles kernels and creates workspaces.
        try:
            return result, self.device.capture_graph(step)
        except torch.OutOfMemoryError:
            return result, step

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Launches a Triton kernel, compiling it if need be, and ticks the heartbeat."""
        with self._compiling:
            kernel.run(*arguments, grid=grid, warmup=False, **COMPILE_OPTIONS | constants)
        self._tick()

    def _launch_elementwise(
        self, kernel: Any, num_rows: int, width: int, *arguments: Any, **constants: Any
    ) -> None:
        """Launches a kernel that tiles a [num_rows, width] matrix by BLOCK_M and BLOCK_N."""
        block_n = min(next_power_of_2(width), ELEMENTWISE_BLOCK)
        block_m = ELEMENTWISE_BLOCK // block_n
        grid = ceil_div(num_rows, block_m), ceil_div(width, block_n)
        self.launch(
            kernel, grid, *arguments, WIDTH=width, BLOCK_M=block_m, BLOCK_N=block_n, **constants
        )

    def _fp8_view(self, x: Tensor) -> Tensor:
        """FP8 data as e4m3 if the GPU supports it, or else as bytes. Other data is unchanged."""
        if x.dtype in (torch.uint8, TORCH_DTYPES["fp8"]):
            return x.view(
                TORCH_DTYPES["fp8"] if self.device.compute_capability >= ADA else torch.uint8
            )
        return x


@cache
def next_power_of_2(value: int, minimum: int = 1) -> int:
    return max(minimum, 1 << (value - 1).bit_length())


def row_stride(x: Tensor) -> int:
    """The stride between the rows of a matrix whose columns are contiguous."""
    if x.stride(1) != 1 and x.shape[1] != 1:
        raise ValueError("The GPU kernels were given rows that are not contiguous.")
    return x.stride(0)
