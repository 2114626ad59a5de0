"""Assembles graph nodes into a row program: orders the instructions, and allocates registers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from stoker.intmath import round_up
from stoker.models.transformers.graph import Columns, Graph, Literal, Node, RowOp, is_run
from stoker.ops.interface.program import Instruction, Opcode, Operand, RowProgram, Strided

_REGISTER_ALIGNMENT = 16  # A cache line.


class AssembledProgram(NamedTuple):
    """A program, and its inputs: whole nodes, and then the tables of its lookups."""

    program: RowProgram
    input_nodes: list[Node]
    tables: list[Columns]


class ProgramAssembler:
    """Assembles the programs of one model, which share their equal index arrays."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._index_arrays: dict[bytes, np.ndarray] = {}

    def assemble(
        self, nodes: Sequence[RowOp], outputs: Sequence[tuple[Columns, torch.dtype]]
    ) -> AssembledProgram:
        """A program that computes `nodes` in order and stores `outputs`. The rest is loaded."""
        graph = self._graph
        reads = [register_operands(node) for node in nodes] + [(each,) for each, _ in outputs]
        # For each node that is read: the columns that it needs registers for, and its last reader.
        spans = {node: range(node.start, node.start + node.width) for node in nodes}
        last_reader: dict[Node, int] = {}
        loaded: dict[Node, range] = {}
        sources: list[list[Node]] = []
        for position, operands in enumerate(reads):
            sources.append([])
            for columns in operands:
                if self._immediate(columns) is not None:
                    continue
                for source, own in graph.split(columns):
                    last_reader[source] = position
                    sources[-1].append(source)
                    if source not in spans:
                        used = range(int(columns[own].min()), int(columns[own].max()) + 1)
                        seen = loaded.get(source, used)
                        loaded[source] = range(
                            min(used.start, seen.start), max(used.stop, seen.stop)
                        )

        registers = _Registers()
        input_nodes = list(loaded)
        tables: list[Columns] = []
        instructions: list[Instruction] = []
        for position, operands in enumerate(reads):
            for source in sources[position]:
                if source not in registers.blocks:
                    span = loaded[source]
                    first_column = Strided(span.start - source.start)
                    instructions.append(
                        Instruction(
                            Opcode.LOAD,
                            registers.allocate(source, span),
                            len(span),
                            (first_column,),
                            input_nodes.index(source),
                        )
                    )
            encoded = tuple(self._encode(columns, registers) for columns in operands)
            if position >= len(nodes):
                output_index = position - len(nodes)
                store = Instruction(Opcode.STORE, 0, len(operands[0]), encoded, output_index)
                instructions.append(store)
            else:
                node = nodes[position]
                argument, count = node.group_size, node.top_k
                if node.opcode is Opcode.TAKE:
                    assert isinstance(encoded[1], Strided)
                    argument, count = encoded[1].start, len(node.operands[1])
                    encoded = encoded[:1]
                elif node.opcode is Opcode.LOOKUP:
                    argument, count = len(input_nodes) + len(tables), len(node.operands[1])
                    tables.append(node.operands[1])
                out = registers.allocate(node, spans[node])
                instructions.append(
                    Instruction(node.opcode, out, node.width, encoded, argument, count)
                )
            for source in set(sources[position]):
                if last_reader[source] == position:
                    registers.free(source)
        output_types = [(len(columns), dtype) for columns, dtype in outputs]
        program = RowProgram(instructions, registers.high_water, output_types)
        return AssembledProgram(program, input_nodes, tables)

    def _immediate(self, columns: Columns) -> float | None:
        """The constant that an operand is, if it is one."""
        node = self._graph.node_of(int(columns[0]))
        if isinstance(node, Literal) and (columns == columns[0]).all():
            return float(node.values[columns[0] - node.start])
        return None

    def _encode(self, columns: Columns, registers: "_Registers") -> Operand:
        if (constant := self._immediate(columns)) is not None:
            return constant
        numbers = columns.copy()
        for node, own in self._graph.split(columns):
            block = registers.blocks[node]
            numbers[own] += block.first_register - block.first_column
        if is_run(numbers):
            return Strided(int(numbers[0]))
        if (numbers == numbers[0]).all():
            return Strided(int(numbers[0]), 0)
        return self._index_arrays.setdefault(numbers.tobytes(), numbers)


def register_operands(node: RowOp) -> tuple[Columns, ...]:
    """The operands that must be in registers: all but a lookup's table."""
    return node.operands[:1] if node.opcode is Opcode.LOOKUP else node.operands


class _Block(NamedTuple):
    first_register: int
    size: int
    first_column: int


class _Registers:
    """A first-fit allocator. Reusing registers keeps a row's working set in the L1 or L2 cache."""

    def __init__(self) -> None:
        self.blocks: dict[Node, _Block] = {}
        self.high_water = 0

    def allocate(self, node: Node, columns: range) -> int:
        size = round_up(len(columns), _REGISTER_ALIGNMENT)
        first = 0
        for block in sorted(self.blocks.values()):
            if first + size <= block.first_register:
                break
            first = block.first_register + block.size
        self.blocks[node] = _Block(first, size, columns.start)
        self.high_water = max(self.high_water, first + size)
        return first

    def free(self, node: Node) -> None:
        del self.blocks[node]
