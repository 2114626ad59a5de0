"""Row programs: any chain of elementwise operations and reductions, fused into one kernel call.

The Transformers backend compiles all that a model does between two matmuls into one program. A
program runs on each row alone, in float32, on that row's array of registers, so it is batch
invariant. Integers and booleans are floats there too, which is exact up to 2**24.
"""

from abc import abstractmethod
from collections.abc import Sequence
from enum import IntEnum, auto
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.ops.interface.base import BaseOps

ProgramHandle = Any  # Opaque: a program in a back end's own encoding.


class Opcode(IntEnum):
    """What an instruction computes, for each j below its size, from its operands a, b and c."""

    LOAD = 0  # out[j] = inputs[argument][row, a[j]], where `a` has column numbers.
    STORE = auto()  # outputs[argument][row, j] = a[j]
    COPY = auto()

    ABS = auto()
    FLOOR = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    TANH = auto()
    SIGMOID = auto()
    SOFTPLUS = auto()  # log(1 + exp(a)), without overflow or a loss of small results.
    ERF = auto()
    SIN = auto()
    COS = auto()

    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MAX = auto()  # A NaN in either operand gives NaN, as it does in MIN and REDUCE_MAX.
    MIN = auto()
    LESS = auto()  # 1 or 0.
    EQUAL = auto()
    WHERE = auto()  # b[j] if a[j] is not 0, and otherwise c[j].

    # In the next three, `a` has groups of `argument` consecutive values.
    REDUCE_SUM = auto()  # out[j] is the sum of group j.
    REDUCE_MAX = auto()
    # For each group, the indices within it of its `count` largest values, the largest first. Of
    # equal values the earlier comes first. A group's indices are distinct even if it has NaNs.
    TOPK = auto()

    # In the next two, an index is clamped to the table, and NaN counts as 0.
    TAKE = auto()  # out[j] = registers[argument + a[j]], of `count` registers.
    LOOKUP = auto()  # out[j] = inputs[argument][0, a[j]], of `count` columns.


class Strided(NamedTuple):
    """The registers from `start` on. With a stride of 0, that one register for every j."""

    start: int
    stride: int = 1


# Registers in order, registers by an int32 array of their numbers, or one constant.
Operand = Strided | np.ndarray | float


class Instruction(NamedTuple):
    """One step of a program. It writes `size` registers from `out` on, none of which it reads."""

    opcode: Opcode
    out: int
    size: int
    operands: tuple[Operand, ...]
    argument: int = 0
    count: int = 0  # type: ignore[assignment]  # It hides `tuple.count`.

    @property
    def operand_size(self) -> int:
        """The number of values that the instruction reads from each operand."""
        if self.opcode in (Opcode.REDUCE_SUM, Opcode.REDUCE_MAX):
            return self.size * self.argument
        if self.opcode is Opcode.TOPK:
            return self.size // self.count * self.argument
        return self.size


class RowProgram(NamedTuple):
    """Instructions that run in order, and the width and dtype of each output.

    An output is int32, float32 or the back end's activation dtype, and one STORE fills it. The
    operand of a LOAD is always a `Strided` with a stride of 1.
    """

    instructions: Sequence[Instruction]
    num_registers: int
    outputs: Sequence[tuple[int, torch.dtype]]


class ProgramOps(BaseOps):
    """Compiling and running row programs."""

    @abstractmethod
    def compile_program(self, program: RowProgram) -> ProgramHandle:
        """Encode a program, in a worker. Equal index arrays are stored once for all programs."""

    @abstractmethod
    def run_program(
        self, program: ProgramHandle, inputs: Sequence[Tensor], num_rows: int
    ) -> list[Tensor]:
        """Run a program on each row, and return its outputs, which are contiguous.

        An input is a matrix of any of the outputs' dtypes, whose rows may be apart in memory. One
        that has a single row serves for every row.
        """
