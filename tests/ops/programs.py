"""Row programs that the tests of every back end share. Importing this needs nothing compiled."""

import math
import random

import numpy as np
import torch

from stoker.ops.interface import Ops
from stoker.ops.interface.program import Instruction, Opcode, RowProgram, Strided

FUNCTIONS = {
    Opcode.ABS: torch.abs,
    Opcode.FLOOR: torch.floor,
    Opcode.SQRT: torch.sqrt,
    Opcode.EXP: torch.exp,
    Opcode.LOG: torch.log,
    Opcode.TANH: torch.tanh,
    Opcode.SIGMOID: torch.sigmoid,
    Opcode.SOFTPLUS: lambda x: torch.logaddexp(x, torch.zeros(())),
    Opcode.ERF: torch.erf,
    Opcode.SIN: torch.sin,
    Opcode.COS: torch.cos,
}
BINARY = [Opcode[name] for name in ("ADD", "SUB", "MUL", "DIV", "MAX", "MIN", "LESS", "EQUAL")]
# Back ends may round these differently. A random program never reads their results, since a
# comparison or an index would turn the last bit into a large difference.
INEXACT = {*FUNCTIONS, Opcode.DIV, Opcode.REDUCE_SUM} - {Opcode.ABS, Opcode.FLOOR}
SPECIAL_VALUES = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-45, 3.4e38, -3.4e38, math.inf, -math.inf, math.nan]
WIDTH = 150  # Of a random program's inputs.


def run(ops: Ops, program: RowProgram, inputs):
    return ops.run_program(ops.compile_program(program), inputs, len(inputs[0]))


def apply(ops: Ops, opcode, *inputs, size=None, argument=0, count=0):
    """Run one instruction, with an input for each of its operands."""
    width = inputs[0].shape[1]
    operands = tuple(Strided(i * width) for i in range(len(inputs)))
    out, size = len(inputs) * width, size or width
    instructions = [
        *(Instruction(Opcode.LOAD, i * width, width, (Strided(0),), i) for i in range(len(inputs))),
        Instruction(opcode, out, size, operands, argument, count),
        Instruction(Opcode.STORE, 0, size, (Strided(out),)),
    ]
    return run(ops, RowProgram(instructions, out + size, [(size, torch.float32)]), inputs)[0]


def floats_of_every_size():
    """One row of floats of every exponent, with more of them where functions bend or saturate."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(-(2**31), 2**31, (40_000,), generator=generator).int()
    ranges = [torch.linspace(-limit, limit, 20_001) for limit in (1.5, 6, 110, 5e6)]
    return torch.cat([bits.view(torch.float32), *ranges, torch.tensor(SPECIAL_VALUES)])[None]


def random_inputs(num_rows):
    """Floats whose rows are apart in memory, integers, and one row of each that all rows share."""
    return [
        torch.randn(num_rows, WIDTH + 9)[:, 3:-6],
        torch.randint(-3, 12, (num_rows, WIDTH)).int(),
        torch.randn(1, WIDTH),
        torch.randint(-3, 12, (1, WIDTH)).int(),
    ]


def random_program(seed) -> RowProgram:
    """A program over `random_inputs` that has every opcode twice, and stores every result.

    Each result lies just below the one before, so that a write past its end would be seen.
    """
    rng = random.Random(seed)
    opcodes = 2 * [each for each in Opcode if each is not Opcode.STORE]
    rng.shuffle(opcodes)
    num_registers = out = (4 + len(opcodes)) * WIDTH
    instructions, readable = [], []
    for index in range(4):
        out -= WIDTH
        instructions.append(Instruction(Opcode.LOAD, out, WIDTH, (Strided(0),), index))
        readable.append(range(out, out + WIDTH))
    for opcode in opcodes:
        instruction = _random_instruction(rng, opcode, readable)
        out -= instruction.size
        instructions.append(instruction._replace(out=out))
        if opcode not in INEXACT:
            readable.append(range(out, out + instruction.size))
    stores, outputs = [], []
    for index, (opcode, out, size, *_) in enumerate(instructions):
        stores.append(Instruction(Opcode.STORE, 0, size, (Strided(out),), index))
        outputs.append((size, torch.int32 if opcode is Opcode.TOPK else torch.float32))
    stores.append(
        Instruction(Opcode.STORE, 0, 37, (_random_operand(rng, 37, readable),), len(outputs))
    )
    return RowProgram(instructions + stores, num_registers, [*outputs, (37, torch.float32)])


def _random_instruction(rng, opcode, readable):
    size, argument, count = rng.choice([1, 3, 16, 33, 64, 149]), 0, 0
    if opcode is Opcode.LOAD:
        columns = Strided(rng.randint(0, WIDTH - size))
        return Instruction(opcode, 0, size, (columns,), rng.randrange(4))
    if opcode in (Opcode.REDUCE_SUM, Opcode.REDUCE_MAX, Opcode.TOPK):
        size, argument = rng.choice([(1, 150), (4, 32), (7, 19), (40, 3), (5, 1)])
        if opcode is Opcode.TOPK:
            count = rng.randint(1, argument)
            size *= count
    elif opcode is Opcode.TAKE:
        table = rng.choice(readable)
        argument, count = table.start, min(len(table), 9)
    elif opcode is Opcode.LOOKUP:
        argument, count = rng.choice([2, 3]), 9
    instruction = Instruction(opcode, 0, size, (), argument, count)
    num_operands = 3 if opcode is Opcode.WHERE else 2 if opcode in BINARY else 1
    operands = [
        _random_operand(rng, instruction.operand_size, readable) for _ in range(num_operands)
    ]
    return instruction._replace(operands=tuple(operands))


def _random_operand(rng, size, readable):
    kind = rng.choice(["constant", "strided", "strided", "runs", "scattered"])
    if kind == "constant":
        return rng.choice([0.0, 1.0, -2.5, 0.3])
    if kind == "strided":
        registers = rng.choice([each for each in readable if len(each) >= size])
        stride = rng.choice([0, 1, 1, 2 if 2 * size <= len(registers) else 1])
        return Strided(rng.choice(registers[: len(registers) - stride * (size - 1)]), stride)
    indices = []
    while len(indices) < size:
        registers, length = rng.choice(readable), rng.randint(1, 40) if kind == "runs" else 1
        first = rng.randrange(len(registers))
        indices += rng.choice([registers[first : first + length], [registers[first]] * length])
    return np.array(indices[:size], np.int32)
