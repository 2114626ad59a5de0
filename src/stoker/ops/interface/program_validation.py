"""The checks that a row program passes once, so that a kernel can run it without any."""

import numpy as np

from stoker.ops.interface.program import Instruction, Opcode, Operand, RowProgram, Strided

MAX_SIZE = 1 << 30  # Of the registers, and of an operand. Kernels index them with 32 bits.

_NUM_OPERANDS = {
    Opcode.ADD: 2,
    Opcode.SUB: 2,
    Opcode.MUL: 2,
    Opcode.DIV: 2,
    Opcode.MAX: 2,
    Opcode.MIN: 2,
    Opcode.LESS: 2,
    Opcode.EQUAL: 2,
    Opcode.WHERE: 3,
}  # The others have one.


def validate_program(program: RowProgram) -> list[int]:
    """Return how many columns each input must have. Raise ValueError if the program is invalid.

    A register must be written before it is read, or one row's values could reach another row.
    """
    if not 0 <= program.num_registers < MAX_SIZE:
        raise ValueError(f"A row program cannot have {program.num_registers} registers.")
    validator = _Validator(program)
    for number, instruction in enumerate(program.instructions):
        try:
            validator.check(instruction)
        except ValueError as error:
            name = instruction.opcode.name
            raise ValueError(f"Instruction {number} ({name}) of a row program {error}.") from None
    if validator.unfilled_outputs:
        raise ValueError(f"A row program never stores output {min(validator.unfilled_outputs)}.")
    return validator.input_widths


class _Validator:
    """What a program's instructions so far have read and written."""

    def __init__(self, program: RowProgram) -> None:
        self.input_widths: list[int] = []
        self.unfilled_outputs = {i: width for i, (width, _) in enumerate(program.outputs)}
        self._is_written = np.zeros(program.num_registers, bool)

    def check(self, instruction: Instruction) -> None:
        opcode, out, size, operands, argument, count = instruction
        _check_sizes(instruction)
        if opcode is Opcode.STORE:
            _require(self.unfilled_outputs.pop(argument, None) == size, "does not fill an output")
            self._read(operands[0], size)
            return
        _require(0 <= out <= len(self._is_written) - size, "writes outside the registers")
        self._is_written[out : out + size] = False  # So that reading one of them fails.
        if opcode is Opcode.LOAD:
            (columns,) = operands
            if not isinstance(columns, Strided) or columns.stride != 1 or columns.start < 0:
                raise ValueError("does not load consecutive columns")
            self._use_input(argument, columns.start + size)
        else:
            for operand in operands:
                self._read(operand, instruction.operand_size)
        if opcode is Opcode.TAKE:
            self._read(Strided(argument), count)
        elif opcode is Opcode.LOOKUP:
            self._use_input(argument, count)
        self._is_written[out : out + size] = True

    def _use_input(self, index: int, width: int) -> None:
        self.input_widths += [0] * (index + 1 - len(self.input_widths))
        self.input_widths[index] = max(self.input_widths[index], width)

    def _read(self, operand: Operand, size: int) -> None:
        registers: slice | np.ndarray
        if isinstance(operand, Strided):
            _require(operand.stride >= 0, "has a negative stride")
            first, last = operand.start, operand.start + operand.stride * (size - 1)
            registers = slice(first, last + 1, operand.stride or 1)
        elif isinstance(operand, np.ndarray):
            _require(operand.shape == (size,), "has an index array of the wrong size")
            first, last, registers = operand.min(), operand.max(), operand
        else:
            return
        _require(first >= 0 and last < len(self._is_written), "reads outside the registers")
        _require(
            bool(self._is_written[registers].all()),
            "reads a register that it writes, or that has no value yet",
        )


def _check_sizes(instruction: Instruction) -> None:
    opcode, _, size, operands, argument, count = instruction
    _require(len(operands) == _NUM_OPERANDS.get(opcode, 1), "has the wrong number of operands")
    _require(argument >= 0, "has a negative argument")
    if opcode is Opcode.TOPK:
        _require(0 < count <= argument and size % count == 0, "has a count that does not fit")
    elif opcode in (Opcode.TAKE, Opcode.LOOKUP):
        _require(count > 0, "has an empty table")
    _require(size > 0 and 0 < instruction.operand_size < MAX_SIZE, "is empty or too large")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
