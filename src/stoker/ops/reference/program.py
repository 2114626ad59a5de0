"""Row programs in plain torch: each instruction is one torch operation over all rows."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor

from stoker.ops.interface.program import Instruction, Opcode, ProgramOps, RowProgram, Strided
from stoker.ops.interface.program_validation import validate_program
from stoker.ops.reference.base import MAX_TEMP_FLOATS, ReferenceBase

_ELEMENTWISE: dict[Opcode, Callable[..., Tensor]] = {
    Opcode.COPY: torch.clone,
    Opcode.ABS: torch.abs,
    Opcode.FLOOR: torch.floor,
    Opcode.SQRT: torch.sqrt,
    Opcode.EXP: torch.exp,
    Opcode.LOG: torch.log,
    Opcode.TANH: torch.tanh,
    Opcode.SIGMOID: torch.sigmoid,
    Opcode.SOFTPLUS: torch.nn.functional.softplus,
    Opcode.ERF: torch.erf,
    Opcode.SIN: torch.sin,
    Opcode.COS: torch.cos,
    Opcode.ADD: torch.add,
    Opcode.SUB: torch.sub,
    Opcode.MUL: torch.mul,
    Opcode.DIV: torch.div,
    Opcode.MAX: torch.maximum,
    Opcode.MIN: torch.minimum,
    Opcode.LESS: torch.lt,
    Opcode.EQUAL: torch.eq,
    Opcode.WHERE: lambda a, b, c: torch.where(a != 0, b, c),
}


class _Program(NamedTuple):
    """A program, and its index arrays on the device by their id."""

    source: RowProgram
    indices: dict[int, Tensor]


class ReferenceProgram(ReferenceBase, ProgramOps):
    """The row program operations in plain torch."""

    def compile_program(self, program: RowProgram) -> _Program:
        validate_program(program)
        indices = {
            id(operand): self._upload_once(operand)
            for instruction in program.instructions
            for operand in instruction.operands
            if isinstance(operand, np.ndarray)
        }
        return _Program(program, indices)

    def run_program(
        self, program: _Program, inputs: Sequence[Tensor], num_rows: int
    ) -> list[Tensor]:
        instructions, num_registers, output_types = program.source
        device = self.device.torch_device
        outputs = [
            torch.empty(num_rows, width, dtype=dtype, device=device)
            for width, dtype in output_types
        ]
        step = max(1, MAX_TEMP_FLOATS // max(1, num_registers))
        for first in range(0, num_rows, step):
            self._tick()
            rows = slice(first, min(first + step, num_rows))
            registers = torch.empty(rows.stop - first, num_registers, device=device)
            for instruction in instructions:
                opcode, out, size, operands, argument, _ = instruction
                if opcode is Opcode.LOAD:
                    assert isinstance(operands[0], Strided)
                    source = inputs[argument][:, operands[0].start :][:, :size]
                    registers[:, out : out + size] = source if len(source) == 1 else source[rows]
                    continue
                values = _read_operands(program, instruction, registers)
                if opcode is Opcode.STORE:
                    outputs[argument][rows] = values[0]
                else:
                    result = _compute(instruction, values, registers, inputs)
                    registers[:, out : out + size] = result
        return outputs

    @cached_property
    def _index_arrays(self) -> dict[bytes, Tensor]:
        """Every program's index arrays on the device, by their digest."""
        return {}

    def _upload_once(self, indices: np.ndarray) -> Tensor:
        host = indices.astype(np.int32)
        digest = blake3(host.tobytes()).digest()
        if digest not in self._index_arrays:
            self._index_arrays[digest] = self.device.upload(torch.from_numpy(host))
        return self._index_arrays[digest]


def _read_operands(program: _Program, instruction: Instruction, registers: Tensor) -> list[Tensor]:
    shape = len(registers), instruction.operand_size
    values = []
    for operand in instruction.operands:
        if isinstance(operand, Strided):
            strides = registers.stride(0), operand.stride
            values.append(registers.as_strided(shape, strides, operand.start))
        elif isinstance(operand, np.ndarray):
            values.append(registers.index_select(1, program.indices[id(operand)]))
        else:
            values.append(registers.new_full((), operand).expand(shape))
    return values


def _compute(
    instruction: Instruction, values: list[Tensor], registers: Tensor, inputs: Sequence[Tensor]
) -> Tensor:
    opcode, _, _, _, argument, count = instruction
    if opcode in _ELEMENTWISE:
        return _ELEMENTWISE[opcode](*values)
    (a,) = values
    if opcode in (Opcode.TAKE, Opcode.LOOKUP):
        indices = a.nan_to_num(0).clamp(0, count - 1).long()
        if opcode is Opcode.TAKE:
            return registers.gather(1, argument + indices)
        return inputs[argument][0][indices]
    groups = a.reshape(len(a), -1, argument)
    if opcode is Opcode.REDUCE_SUM:
        return groups.sum(2)
    if opcode is Opcode.REDUCE_MAX:
        return groups.amax(2)
    return groups.argsort(dim=2, descending=True, stable=True)[..., :count].flatten(1)
