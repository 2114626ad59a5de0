"""Generating the source of a row program's Triton kernel.

A kernel instance takes one row at a time. It runs a loop for each result that the plan keeps in
scratch memory, and one for each output, with a barrier before a loop that reads what an earlier one
wrote. Constants, index arrays and each input's first column are arguments, so layers that differ
only in them share a kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from stoker.ops.gpu.base import next_power_of_2
from stoker.ops.gpu.program_plan import (
    ALIGNMENT,
    Layout,
    PlannedOperand,
    Read,
    Selection,
    is_elementwise,
    plan_program,
)
from stoker.ops.interface.program import Opcode, RowProgram, Strided

KERNEL_NAME = "row_program"
MAX_BLOCK = 2048  # Values in one iteration of a loop.
VALUES_PER_WARP = 256

# These use the names of kernels/program.py.
_EXPRESSIONS = {
    Opcode.ABS: "tl.abs({})",
    Opcode.FLOOR: "tl.floor({})",
    Opcode.SQRT: "tl.sqrt_rn({})",
    Opcode.EXP: "tl.exp({})",
    Opcode.LOG: "tl.log({})",
    Opcode.TANH: "tanh({})",
    Opcode.SIGMOID: "sigmoid({})",
    Opcode.SOFTPLUS: "softplus({})",
    Opcode.ERF: "tl.erf({})",
    Opcode.SIN: "tl.sin({})",  # Libdevice's, which is accurate for any argument.
    Opcode.COS: "tl.cos({})",
    Opcode.ADD: "{} + {}",
    Opcode.SUB: "{} - {}",
    Opcode.MUL: "{} * {}",
    Opcode.DIV: "tl.div_rn({}, {})",  # Triton's `/` is approximate, which a FLOOR would show.
    Opcode.MAX: "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    Opcode.MIN: "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    Opcode.LESS: "({} < {}).to(tl.float32)",
    Opcode.EQUAL: "({} == {}).to(tl.float32)",
    Opcode.WHERE: "tl.where({0} == 0, {2}, {1})",
}


class KernelSource(NamedTuple):
    """A kernel's source, and what a launch of it needs.

    Its arguments are `x, x_first_column, x_stride, x_last_row` for each input, the outputs, and
    then `constants, indices, scratch, num_rows`. The grid's first axis divides the rows. Its second
    divides the outputs' columns, and each instance along it fills its own scratch memory.
    """

    text: str
    first_columns: dict[int, int]  # By the numbers of the inputs that it takes, in its order.
    constants: np.ndarray
    indices: np.ndarray
    scratch_size: int  # In float32 values, for each instance.
    num_warps: int
    max_column_splits: int  # With more, instances would mostly repeat each other's work.


class _Index(NamedTuple):
    """The code for the positions that a loop's lanes work on."""

    code: str
    mask: str | None = None  # None if every lane's position is valid.


def generate_kernel(program: RowProgram) -> KernelSource:
    return _Generator(program).generate()


class _Generator:
    """Writes one kernel. A method that returns a string gives the variable that holds a value."""

    def __init__(self, program: RowProgram) -> None:
        self._program = program
        self._plan = plan_program(program)
        self._lines: list[str] = []
        self._depth = 2
        self._num_variables = 0
        self._first_columns = _first_columns(program)
        self._constants: list[float] = []
        self._indices = np.zeros(0, np.int32)
        self._index_offsets: dict[bytes, int] = {}
        self._written_since_barrier: set[int] = set()
        # The state of the loop that is being written.
        self._variables: dict[str, str] = {}  # By their expressions.
        self._values: dict[tuple[int, _Index], str] = {}
        self._needs_barrier = False

    def generate(self) -> KernelSource:
        instructions, plan = self._program.instructions, self._plan
        stores = [n for n, each in enumerate(instructions) if each.opcode is Opcode.STORE]
        for number in [*plan.scratch_offsets, *stores]:
            self._write_loop(number)
        if plan.scratch_size:
            self._write("tl.debug_barrier()")  # The next row overwrites the scratch memory.

        scratch_work = sum(instructions[number].operand_size for number in plan.scratch_offsets)
        widest_output = max((instructions[number].size for number in stores), default=1)
        block = _block_size(max(widest_output, scratch_work))
        return KernelSource(
            text="\n".join([*self._header(), *self._lines, ""]),
            first_columns=self._first_columns,
            constants=np.array(self._constants, np.float32),
            indices=self._indices,
            scratch_size=plan.scratch_size,
            num_warps=max(1, block // VALUES_PER_WARP),
            max_column_splits=max(1, widest_output // max(MAX_BLOCK, scratch_work)),
        )

    def _header(self) -> list[str]:
        inputs = [f"x{number}" for number in self._first_columns]
        arguments = [f"{x}, {x}_first_column, {x}_stride, {x}_last_row" for x in inputs]
        arguments += [f"y{number}" for number in range(len(self._program.outputs))]
        arguments += ["constants", "indices", "scratch", "num_rows"]
        counts = [*(f"{x}_last_row" for x in inputs), "num_rows"]
        lines = [
            f"@triton.jit(do_not_specialize={counts})",
            f"def {KERNEL_NAME}({', '.join(arguments)}):",
            "    split, num_splits = tl.program_id(1), tl.num_programs(1)",
        ]
        if size := self._plan.scratch_size:
            lines += [
                f"    scratch += (tl.program_id(0).to(tl.int64) * num_splits + split) * {size}"
            ]
        lines += ["    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):"]
        lines += [
            f"        {x}_row = row_start({x} + {x}_first_column, {x}_stride, {x}_last_row, row)"
            for x in inputs
        ]
        return lines

    def _write_loop(self, number: int) -> None:
        self._variables, self._values, self._needs_barrier = {}, {}, False
        first_line = len(self._lines)
        instruction = self._program.instructions[number]
        if instruction.opcode is Opcode.STORE:
            self._write_output(number)
        elif is_elementwise(instruction):
            self._write_elementwise(number)
        else:
            self._write_groups(number)
        if self._needs_barrier:
            self._lines.insert(first_line, "    " * self._depth + "tl.debug_barrier()")
            self._written_since_barrier.clear()
        self._written_since_barrier.add(number)

    def _write_output(self, number: int) -> None:
        instruction = self._program.instructions[number]
        size, y = instruction.size, f"y{instruction.argument}"
        block, j = _block_size(size), f"j{number}"
        with self._loop(f"{j}_start", f"split * {block}", size, f"num_splits * {block}"):
            self._write(f"{j} = {j}_start + tl.arange(0, {block})")
            value = self._read(self._plan.operands[number][0], _Index(j, f"{j} < {size}"))
            pointers = f"{y} + tl.cast(row, tl.int64) * {size} + {j}"
            self._write(f"tl.store({pointers}, {value}.to({y}.dtype.element_ty), {j} < {size})")

    def _write_elementwise(self, number: int) -> None:
        size, offset = self._program.instructions[number].size, self._plan.scratch_offsets[number]
        block, j = _block_size(size), f"j{number}"
        with self._loop(f"{j}_start", 0, size, block):
            self._write(f"{j} = {j}_start + tl.arange(0, {block})")
            value = self._compute(number, _Index(j, f"{j} < {size}"))
            self._write(f"tl.store(scratch + {offset} + {j}, {value}, {j} < {size})")

    def _write_groups(self, number: int) -> None:
        """A reduction or a TOPK, on tiles of [groups, members of a group]."""
        instruction = self._program.instructions[number]
        opcode, group_size, count = instruction.opcode, instruction.argument, instruction.count
        num_groups = instruction.operand_size // group_size
        block_n = _block_size(group_size)
        block_m = min(_block_size(num_groups), MAX_BLOCK // block_n)
        out = f"scratch + {self._plan.scratch_offsets[number]}"
        # Triton gives a name one type throughout nested loops, so each loop has its own names.
        group, member, mask, acc, key, rank = (
            f"{name}{number}" for name in ("group", "member", "mask", "acc", "key", "rank")
        )
        is_group = f"{group} < {num_groups}"

        def fold(initial: str, function: str, *arguments: str) -> None:
            self._write(f"{acc} = tl.full(({block_m}, {block_n}), {initial})")
            with self._loop(f"{member}_start", 0, group_size, block_n):
                self._write(f"{member} = {member}_start + tl.arange(0, {block_n})[None, :]")
                self._write(f"{mask} = ({is_group}) & ({member} < {group_size})")
                j = self._assign(f"{group} * {group_size} + {member}")
                value = self._read(self._plan.operands[number][0], _Index(j, mask))
                self._write(f"{acc} = {function}({', '.join([acc, value, mask, *arguments])})")

        with self._loop(f"{group}_start", 0, num_groups, block_m):
            self._write(f"{group} = {group}_start + tl.arange(0, {block_m})[:, None]")
            if opcode is Opcode.REDUCE_SUM:
                fold("0, tl.float32", "fold_sum")
                self._write(f"tl.store({out} + {group}, tl.sum({acc}, 1)[:, None], {is_group})")
            elif opcode is Opcode.REDUCE_MAX:
                fold("-float('inf'), tl.float32", "fold_max")
                self._write(f"tl.store({out} + {group}, row_max({acc})[:, None], {is_group})")
            else:  # Each pass finds the highest sort key below the last one.
                self._write(f"{key} = tl.full(({block_m}, 1), KEY_BOUND, tl.int64)")
                with self._loop(rank, 0, count, 1):
                    fold("-KEY_BOUND, tl.int64", "fold_next_key", member, key)
                    self._write(f"{key} = tl.max({acc}, 1)[:, None]")
                    pointers = f"{out} + {group} * {count} + {rank}"
                    self._write(f"tl.store({pointers}, index_of({key}).to(tl.float32), {is_group})")

    def _compute(self, number: int, index: _Index) -> str:
        """An elementwise instruction's result at these positions."""
        opcode, _, _, (first, *_), argument, count = self._program.instructions[number]
        operands = self._plan.operands[number]
        if opcode is Opcode.LOAD:
            assert isinstance(first, Strided)
            start = first.start - self._first_columns[argument]
            return self._load(f"x{argument}_row + {start}", index, ".to(tl.float32)")
        if opcode is Opcode.COPY:
            return self._read(operands[0], index)
        if opcode is Opcode.REDUCE_SUM:
            members = [self._assign(f"{index.code} * {argument} + {n}") for n in range(argument)]
            terms = [self._read(operands[0], _Index(j, index.mask)) for j in members]
            return self._assign(" + ".join(terms))
        if opcode in (Opcode.TAKE, Opcode.LOOKUP):
            clamped = _Index(self._assign(f"to_index({self._read(operands[0], index)}, {count})"))
            if opcode is Opcode.TAKE:
                return self._read(operands[1], clamped)
            return self._load(f"x{argument}", clamped, ".to(tl.float32)")
        values = [self._read(operand, index) for operand in operands]
        return self._assign(_EXPRESSIONS[opcode].format(*values))

    def _read(self, operand: PlannedOperand, index: _Index) -> str:
        """An operand's values at these positions."""
        if isinstance(operand, Selection):
            choice = self._locate(operand.choices, index).code
            value, *others = (self._read(read, index) for read in operand.reads)
            for number, other in enumerate(others, 1):
                value = self._assign(f"tl.where({choice} == {number}, {other}, {value})")
            return value
        if not isinstance(operand, Read):
            self._constants.append(operand)
            return self._assign(f"tl.load(constants + {len(self._constants) - 1})")
        writer, index = operand.writer, self._locate(operand.positions, index)
        if writer is None:
            self._needs_barrier |= bool(self._written_since_barrier)
            return self._load("scratch", index)
        if writer in self._plan.scratch_offsets:
            self._needs_barrier |= writer in self._written_since_barrier
            return self._load(f"scratch + {self._plan.scratch_offsets[writer]}", index)
        if (writer, index) not in self._values:
            self._values[writer, index] = self._compute(writer, index)
        return self._values[writer, index]

    def _locate(self, positions: Layout | np.ndarray, index: _Index) -> _Index:
        """The entries of `positions` at `index`."""
        if isinstance(positions, Layout):
            return self._apply_layout(positions, index)
        return _Index(self._load(f"indices + {self._place_indices(positions)}", index))

    def _apply_layout(self, layout: Layout, index: _Index) -> _Index:
        terms, inner_size = [], 1
        for axis, (size, stride) in enumerate(layout.axes, 1):
            if stride:
                term = index.code if inner_size == 1 else f"{index.code} // {inner_size}"
                if axis < len(layout.axes):
                    term += f" % {size}"
                terms.append(term if stride == 1 else f"{term} * {stride}")
            inner_size *= size
        if not terms:
            return _Index(str(layout.start))
        if layout.start:
            terms.append(str(layout.start))
        return (
            index if terms == [index.code] else _Index(self._assign(" + ".join(terms)), index.mask)
        )

    def _load(self, start: str, index: _Index, conversion: str = "") -> str:
        """A masked lane gets 0, which is a valid position if this loads an index array."""
        mask = f", {index.mask}, 0" if index.mask else ""
        return self._assign(f"tl.load({start} + {index.code}{mask}){conversion}")

    def _place_indices(self, positions: np.ndarray) -> int:
        """Where an index array begins in the kernel's `indices`."""
        key = positions.tobytes()
        if key not in self._index_offsets:
            self._index_offsets[key] = len(self._indices)
            padding = np.zeros(-len(positions) % ALIGNMENT, np.int32)
            self._indices = np.concatenate([self._indices, positions, padding])
        return self._index_offsets[key]

    def _assign(self, expression: str) -> str:
        if expression not in self._variables:
            self._variables[expression] = f"v{self._num_variables}"
            self._num_variables += 1
            self._write(f"{self._variables[expression]} = {expression}")
        return self._variables[expression]

    @contextmanager
    def _loop(self, name: str, start: int | str, stop: int, step: int | str) -> Iterator[None]:
        self._write(f"for {name} in range({start}, {stop}, {step}):")
        self._depth += 1
        yield
        self._depth -= 1

    def _write(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)


def _first_columns(program: RowProgram) -> dict[int, int]:
    """The first column that the program loads of each input. That of a LOOKUP's table is 0."""
    columns: dict[int, int] = {}
    for opcode, _, _, (first, *_), argument, _ in program.instructions:
        if opcode is Opcode.LOOKUP:
            columns[argument] = 0
        elif opcode is Opcode.LOAD:
            assert isinstance(first, Strided)
            columns[argument] = min(first.start, columns.get(argument, first.start))
    return columns


def _block_size(size: int) -> int:
    return min(next_power_of_2(size), MAX_BLOCK)
