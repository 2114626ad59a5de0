"""Row programs on a GPU: each distinct program becomes a Triton kernel of its own."""

import hashlib
import linecache
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.intmath import ceil_div
from stoker.ops.gpu.base import MAX_REGISTERS, GpuBase, row_stride
from stoker.ops.gpu.kernels import program as kernels
from stoker.ops.gpu.program_codegen import KERNEL_NAME, generate_kernel
from stoker.ops.interface.program import ProgramOps, RowProgram
from stoker.ops.interface.program_validation import validate_program

MAX_SCRATCH_FLOATS = 1 << 24  # For all instances of a launch, unless one alone needs more.
INSTANCES_PER_COMPUTE_UNIT = 8  # As many as an SM holds of the largest.


class CompiledProgram(NamedTuple):
    """A program's kernel and tables. `KernelSource` explains the other fields."""

    kernel: Any
    constants: Tensor | None
    indices: Tensor | None
    input_widths: Sequence[int]  # The least.
    outputs: Sequence[tuple[int, torch.dtype]]
    first_columns: dict[int, int]
    scratch_size: int
    num_warps: int
    max_column_splits: int


class GpuProgram(GpuBase, ProgramOps):
    """A row's arithmetic is the same in any grid, so programs are always batch-invariant."""

    def compile_program(self, program: RowProgram) -> CompiledProgram:
        input_widths = validate_program(program)
        source = generate_kernel(program)
        return CompiledProgram(
            kernel=_define_kernel(source.text),
            constants=self._upload_once(source.constants),
            indices=self._upload_once(source.indices),
            input_widths=input_widths,
            outputs=program.outputs,
            first_columns=source.first_columns,
            scratch_size=source.scratch_size,
            num_warps=source.num_warps,
            max_column_splits=source.max_column_splits,
        )

    def run_program(
        self, program: CompiledProgram, inputs: Sequence[Tensor], num_rows: int
    ) -> list[Tensor]:
        device = self.device.torch_device
        outputs = [
            torch.empty(num_rows, width, dtype=dtype, device=device)
            for width, dtype in program.outputs
        ]
        if num_rows == 0:
            return outputs
        grid = self._program_grid(program, num_rows)
        scratch = None
        if program.scratch_size:
            scratch = torch.empty(*grid, program.scratch_size, dtype=torch.float32, device=device)
        arguments: list[Tensor | int] = []
        for number, first_column in program.first_columns.items():
            x = inputs[number]
            if x.shape[0] not in (1, num_rows) or x.shape[1] < program.input_widths[number]:
                raise ValueError(f"Input {number} of a row program is too small: {list(x.shape)}.")
            arguments += [x, first_column, row_stride(x), len(x) - 1]
        # With fused multiply-adds, a value that two loops both compute could round differently.
        self.launch(
            program.kernel, grid,
            *arguments, *outputs, program.constants, program.indices, scratch, num_rows,
            num_warps=program.num_warps, num_stages=1, maxnreg=MAX_REGISTERS,
            enable_fp_fusion=False,
        )  # fmt: skip
        return outputs

    def _program_grid(self, program: CompiledProgram, num_rows: int) -> tuple[int, int]:
        """Instances along the rows, and along the columns so that a small batch fills the GPU."""
        num_units = self.device.num_compute_units
        num_splits = min(ceil_div(2 * num_units, num_rows), program.max_column_splits)
        if not program.scratch_size:
            return num_rows, num_splits
        max_instances = max(1, MAX_SCRATCH_FLOATS // program.scratch_size)
        max_instances = min(max_instances, INSTANCES_PER_COMPUTE_UNIT * num_units)
        num_splits = min(num_splits, max_instances)
        return min(num_rows, max_instances // num_splits), num_splits

    @cached_property
    def _program_tables(self) -> dict[tuple[np.dtype, bytes], Tensor]:
        return {}

    def _upload_once(self, table: np.ndarray) -> Tensor | None:
        """A table on the device, shared by all programs with an equal one. None if it is empty."""
        if not len(table):
            return None
        key = table.dtype, table.tobytes()
        if key not in self._program_tables:
            self._program_tables[key] = self.device.upload(torch.from_numpy(table))
        return self._program_tables[key]


@cache
def _define_kernel(text: str) -> Any:
    """Triton reads a kernel's source through `inspect`, which finds it in `linecache`."""
    filename = f"{KERNEL_NAME}_{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    names = dict(vars(kernels))
    exec(compile(text, filename, "exec"), names)
    return names[KERNEL_NAME]
