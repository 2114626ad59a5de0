"""Row programs on the C++ interpreter."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, require
from stoker.ops.interface.program import Instruction, Operand, ProgramOps, RowProgram, Strided
from stoker.ops.interface.program_validation import validate_program

_DTYPES = (torch.float32, torch.int32)


class _Program(NamedTuple):
    """A native program, with what is needed to check its inputs and allocate its outputs."""

    native: _kernels.Program
    input_widths: list[int]
    outputs: list[tuple[int, bool]]  # The width of each, and whether it is int32.


class CpuProgram(CpuBase, ProgramOps):
    """The row program operations on the C++ kernels."""

    def compile_program(self, program: RowProgram) -> _Program:
        input_widths = validate_program(program)
        require(all(dtype in _DTYPES for _, dtype in program.outputs), "an output of another dtype")
        instructions = [self._encode_instruction(each) for each in program.instructions]
        outputs = [(width, dtype is torch.int32) for width, dtype in program.outputs]
        return _Program(
            _kernels.Program(instructions, program.num_registers), input_widths, outputs
        )

    def run_program(
        self, program: _Program, inputs: Sequence[Tensor], num_rows: int
    ) -> list[Tensor]:
        require(len(inputs) >= len(program.input_widths), "too few inputs for the program")
        input_views = []
        for x, min_width in zip(inputs, program.input_widths, strict=False):
            rows, width = x.shape
            stride, column_stride = x.stride()
            dtype = x.dtype
            require(
                rows in (num_rows, 1) and width >= min_width, "rows that do not fit the program"
            )
            require(
                dtype in _DTYPES and (column_stride == 1 or width == 1),
                "rows that are not contiguous float32 or int32",
            )
            input_views.append((x.data_ptr(), 0 if rows == 1 else stride, dtype is torch.int32))
        outputs, output_views = [], []
        for width, is_int32 in program.outputs:
            out = self._buffers.new(num_rows, width)
            outputs.append(out.view(torch.int32) if is_int32 else out)
            output_views.append((out.data_ptr(), width, is_int32))
        self._dispatcher.run_program(program.native, input_views, output_views, num_rows)
        return outputs

    @cached_property
    def _index_arrays(self) -> dict[bytes, _kernels.IndexArray]:
        """Every program's index arrays, by their digest. The programs point into them."""
        return {}

    def _encode_instruction(self, instruction: Instruction) -> _kernels.Instruction:
        opcode, out, size, operands, argument, count = instruction
        operand_size = instruction.operand_size
        encoded = [self._encode_operand(operand, operand_size) for operand in operands]
        return _kernels.Instruction(
            _kernels.Opcode[opcode.name], out, size, operand_size, argument, count, encoded
        )

    def _encode_operand(self, operand: Operand, size: int) -> _kernels.Operand:
        if isinstance(operand, Strided):
            if operand.stride == 1:
                return _kernels.Operand.contiguous(operand.start)
            if operand.stride == 0:
                return _kernels.Operand.broadcast(operand.start)
            operand = operand.start + operand.stride * np.arange(size)
        if not isinstance(operand, np.ndarray):
            return _kernels.Operand.constant(float(operand))
        indices = np.ascontiguousarray(operand, np.int32)
        digest = blake3(indices.tobytes()).digest()
        if digest not in self._index_arrays:
            self._index_arrays[digest] = _kernels.IndexArray(indices.ctypes.data, size)
        return self._index_arrays[digest].operand()
