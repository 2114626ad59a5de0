"""Which results of a row program a GPU keeps in scratch memory, and which it fuses into readers.

The plan drops the program's registers, and names each value by the instruction that wrote it and
its position in that instruction's result. An elementwise result is then computed wherever it is
read, with no trip through memory. A result in scratch memory has a place of its own, so nothing
that a row has written there is overwritten before the row is done.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from stoker.intmath import round_up
from stoker.ops.interface.program import Instruction, Opcode, Operand, RowProgram, Strided

MAX_UNROLLED_SUM = 16  # A sum of so few values, such as a token's experts, is a chain of additions.
# A result that has several readers is computed again for each, if it takes at most this many
# instructions. Without a limit, a kernel's code could grow exponentially.
MAX_RECOMPUTED = 12
# An operand with so few writers, such as RoPE's two halves, is computed by each and then selected.
MAX_SELECTED = 3
ALIGNMENT = 16  # In values. It lets Triton use vector loads and stores.


class Layout(NamedTuple):
    """Positions that a kernel can compute, with no index array: those of a tensor's view."""

    start: int
    axes: list[tuple[int, int]]  # The size and stride of each, from the innermost.


class Read(NamedTuple):
    """Where an operand's values are: positions in an instruction's result, or in scratch memory."""

    writer: int | None  # The instruction's number. None if several wrote them, in scratch memory.
    positions: Layout | np.ndarray


class Selection(NamedTuple):
    """An operand whose every value comes from one of several reads."""

    choices: Layout | np.ndarray  # For each value, the index of its read.
    reads: list[Read]


PlannedOperand = Read | Selection | float


class ProgramPlan(NamedTuple):
    """A program's data flow. Instructions go by their numbers."""

    operands: list[list[PlannedOperand]]  # A TAKE's table follows its index. A LOAD has none.
    scratch_offsets: dict[int, int]  # Of the results that are kept there.
    scratch_size: int  # In float32 values, for one row.


class _Origin(NamedTuple):
    """For each value of an operand, the instruction that wrote it, and its position there."""

    writers: np.ndarray
    positions: np.ndarray
    distinct_writers: list[int]  # In ascending order.


def plan_program(program: RowProgram) -> ProgramPlan:
    instructions = program.instructions
    origins = _trace_operands(program)
    scratch_offsets: dict[int, int] = {}
    scratch_size = 0
    for number in sorted(_choose_scratch_results(program, origins)):
        scratch_offsets[number] = scratch_size
        scratch_size += round_up(instructions[number].size, ALIGNMENT)
    offsets = np.array([scratch_offsets.get(number, 0) for number in range(len(instructions))])

    def locate(origin: _Origin | float) -> PlannedOperand:
        if not isinstance(origin, _Origin):
            return origin
        writers, positions, distinct = origin
        if len(distinct) == 1:
            return Read(distinct[0], _find_layout(positions))
        if all(writer in scratch_offsets for writer in distinct):
            return Read(None, _find_layout(offsets[writers] + positions))
        reads = [Read(w, _find_layout(np.where(writers == w, positions, 0))) for w in distinct]
        return Selection(_find_layout(np.searchsorted(distinct, writers)), reads)

    operands = [[locate(origin) for origin in each] for each in origins]
    return ProgramPlan(operands, scratch_offsets, scratch_size)


def is_elementwise(instruction: Instruction) -> bool:
    """Whether each lane of a kernel can compute one of the instruction's values by itself."""
    if instruction.opcode is Opcode.REDUCE_SUM:
        return instruction.argument <= MAX_UNROLLED_SUM
    return instruction.opcode not in (Opcode.REDUCE_MAX, Opcode.TOPK)


def _trace_operands(program: RowProgram) -> list[list[_Origin | float]]:
    """Follows every operand of every instruction to the last writers of its registers."""
    writers = np.zeros(program.num_registers, np.int32)
    positions = np.zeros(program.num_registers, np.int32)

    def trace(operand: Operand, size: int) -> _Origin | float:
        if isinstance(operand, Strided):
            operand = operand.start + operand.stride * np.arange(size if operand.stride else 1)
        if isinstance(operand, np.ndarray):
            (distinct,) = np.bincount(writers[operand]).nonzero()
            return _Origin(writers[operand], positions[operand], distinct.tolist())
        return operand

    origins = []
    for number, instruction in enumerate(program.instructions):
        opcode, out, size, operands, argument, count = instruction
        traced = []
        if opcode is not Opcode.LOAD:
            traced = [trace(operand, instruction.operand_size) for operand in operands]
        if opcode is Opcode.TAKE:
            traced.append(trace(Strided(argument), count))
        origins.append(traced)
        if opcode is not Opcode.STORE:
            writers[out : out + size] = number
            positions[out : out + size] = np.arange(size)
    return origins


def _choose_scratch_results(program: RowProgram, origins: list[list[_Origin | float]]) -> set[int]:
    """The instructions whose results cannot be fused into their readers, or cost too much there."""
    instructions = program.instructions
    chosen = {number for number, each in enumerate(instructions) if not is_elementwise(each)}
    sources: list[list[int]] = []
    for each in origins:
        sources.append([])
        for origin in each:
            if not isinstance(origin, _Origin):
                continue
            if len(origin.distinct_writers) > MAX_SELECTED:
                chosen.update(origin.distinct_writers)
                continue
            for writer in origin.distinct_writers:
                sources[-1].append(writer)
                if _is_costly_broadcast(instructions[writer], origin.positions):
                    chosen.add(writer)

    num_readers = Counter(writer for writers in sources for writer in writers)
    costs: list[int] = []
    for number, writers in enumerate(sources):
        num_reads = instructions[number].operand_size // instructions[number].size
        read_cost = sum(1 if writer in chosen else costs[writer] for writer in writers)
        costs.append(1 + num_reads * read_cost)
        is_shared = num_readers[number] > 1
        # Even with one reader, a long chain is cut, to bound the depth of the generator's calls.
        if costs[number] > (MAX_RECOMPUTED if is_shared else 8 * MAX_RECOMPUTED):
            chosen.add(number)
    return {number for number in chosen if instructions[number].opcode is not Opcode.STORE}


def _is_costly_broadcast(writer: Instruction, positions: np.ndarray) -> bool:
    """Whether fusing would compute values many times over, such as RoPE's cosines for each head.

    A single value is cheap, since a thread computes it once for all its lanes.
    """
    if writer.opcode is Opcode.LOAD or (positions == positions[0]).all():
        return False
    return len(positions) > MAX_SELECTED * writer.size


def _find_layout(positions: np.ndarray) -> Layout | np.ndarray:
    """The layout that gives these positions, or if there is none, the positions themselves."""
    axes = []
    starts = positions
    while len(starts) > 1:
        steps = np.diff(starts)
        stride = int(steps[0])
        (breaks,) = np.nonzero(steps != stride)
        size = int(breaks[0]) + 1 if len(breaks) else len(starts)
        if len(starts) % size or ((breaks + 1) % size).any():
            return positions.astype(np.int32)
        axes.append((size, stride))
        starts = starts[::size]
    return Layout(int(positions[0]), axes)
