"""What the operations share: launching a kernel, and capturing a step."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from stoker.config import Dtype
from stoker.ops.gpu.interpreter import configure_interpreter
from stoker.ops.interface import Card
from stoker.ops.reference.base import TORCH, ReferenceBase
from stoker.pulse import Pulse

ADA, HOPPER = 89, 90
REGISTERS = 255  # Left to itself, the assembler spills to stay at a rounder number.
COMPILING_SECONDS = 300  # For one kernel.
TILE = 1024  # Values for one program of a kernel that only streams.
OPTIONS = {"enable_fp_fusion": True}  # Triton's default is changing.


class GpuBase(ReferenceBase):
    def __init__(self, card: Card, *, invariant: bool) -> None:
        super().__init__(1, card)
        self.invariant, self.pads = invariant, card.captures
        self.description = f"{card.device} ({card.name}) with Triton kernels"
        if triton.knobs.runtime.interpret:
            self.description = "Triton's interpreter (very slow, for testing)"
            configure_interpreter()
        self.description += ", batch-invariant" * invariant
        self.numerics = f"triton {triton.__version__} {card.name} {invariant}"
        self._compiling = ExitStack()

    def floats(self, dtype: Dtype) -> torch.dtype:
        return TORCH[dtype]

    def start(self, pulse: Pulse) -> None:
        super().start(pulse)

        def before_compile(**_: object) -> None:
            self._compiling.enter_context(pulse.vouching(COMPILING_SECONDS))

        triton.knobs.runtime.jit_cache_hook = before_compile

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        result = step()  # This one compiles, and makes whatever is made at first use.
        try:
            return result, self.card.capture(step)
        except torch.OutOfMemoryError:
            return result, step

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **fixed: Any) -> None:
        with self._compiling:
            kernel.run(*arguments, grid=grid, warmup=False, **OPTIONS, **fixed)
        self._tick()

    def _by_tiles(self, kernel: Any, rows: int, width: int, *arguments: Any, **fixed: Any) -> None:
        wide = min(covering(width), TILE)
        grid = parts(rows, TILE // wide), parts(width, wide)
        self.launch(kernel, grid, *arguments, WIDTH=width, TALL=TILE // wide, WIDE=wide, **fixed)

    def _readable(self, x: Tensor) -> Tensor:
        """A kernel takes e4m3 as bytes, unless the card can convert it."""
        if x.dtype in (torch.uint8, TORCH["fp8"]):
            return x.view(TORCH["fp8"] if self.card.capability >= ADA else torch.uint8)
        return x


@cache
def covering(count: int, least: int = 1) -> int:
    """A power of two."""
    return max(least, 1 << (count - 1).bit_length())


def parts(count: int, size: int) -> int:
    return -(-count // size)


def stride(x: Tensor) -> int:
    if x.stride(1) != 1 and x.shape[1] != 1:
        raise ValueError("The GPU kernels were given rows that are not contiguous.")
    return x.stride(0)
