"""Row programs like those of real layers, for the tests and for benchmarks/gpu.py.

Each function returns a program, and a function that makes its inputs for a number of rows.
"""

import numpy as np
import torch

from stoker.ops.interface.program import Instruction, Opcode, RowProgram, Strided


class Builder:
    """Writes a program. A value is the array of its registers' numbers."""

    def __init__(self):
        self.instructions, self.outputs, self.num_registers = [], [], 0

    def add(self, opcode, size, *operands, argument=0, count=0):
        out, self.num_registers = self.num_registers, self.num_registers + size
        self.instructions.append(Instruction(opcode, out, size, operands, argument, count))
        return np.arange(out, out + size, dtype=np.int32)

    def load(self, number, size, start=0):
        return self.add(Opcode.LOAD, size, Strided(start), argument=number)

    def apply(self, opcode, *values):
        """An elementwise instruction, whose operands broadcast as NumPy's do."""
        shape = np.broadcast_shapes(*map(np.shape, values))
        operands = [
            x if isinstance(x, float) else np.broadcast_to(x, shape).flatten() for x in values
        ]
        return self.add(opcode, int(np.prod(shape)), *operands).reshape(shape)

    def reduce(self, opcode, x, count=0):
        """Along the last axis, which keeps one value, or the `count` of a TOPK."""
        size = x.size // x.shape[-1] * (count or 1)
        out = self.add(opcode, size, x.flatten(), argument=x.shape[-1], count=count)
        return out.reshape(*x.shape[:-1], -1)

    def rms_norm(self, x, weight):
        total = self.reduce(Opcode.REDUCE_SUM, self.apply(Opcode.MUL, x, x))
        variance = self.apply(Opcode.ADD, self.apply(Opcode.DIV, total, float(x.shape[-1])), 1e-6)
        scale = self.apply(Opcode.DIV, 1.0, self.apply(Opcode.SQRT, variance))
        return self.apply(Opcode.MUL, self.apply(Opcode.MUL, x, scale), weight)

    def store(self, x, dtype):
        store = Instruction(Opcode.STORE, 0, x.size, (x.flatten(),), len(self.outputs))
        self.instructions.append(store)
        self.outputs.append((x.size, dtype))

    def build(self):
        return RowProgram(self.instructions, self.num_registers, self.outputs)


def add_and_norm(dtype, width):
    b = Builder()
    residual = b.apply(Opcode.ADD, b.load(0, width), b.load(1, width))
    b.store(residual, torch.float32)
    b.store(b.rms_norm(residual, b.load(2, width)), dtype)

    def make_inputs(rows):
        return [torch.randn(rows, width).to(dtype), torch.randn(rows, width), torch.randn(1, width)]

    return b.build(), make_inputs


def norm_and_rope(dtype, heads, head_dim):
    """At positions in the millions, where a fast sine would be far off."""
    b, half = Builder(), head_dim // 2
    x = b.rms_norm(b.load(0, heads * head_dim).reshape(heads, head_dim), b.load(1, head_dim))
    angles = b.apply(Opcode.MUL, b.load(2, 1), b.load(3, half))
    cos, sin = (np.tile(b.apply(opcode, angles), 2) for opcode in (Opcode.COS, Opcode.SIN))
    rotated = np.concatenate([b.apply(Opcode.MUL, x[:, half:], -1.0), x[:, :half]], axis=1)
    products = b.apply(Opcode.MUL, x, cos), b.apply(Opcode.MUL, rotated, sin)
    b.store(b.apply(Opcode.ADD, *products), dtype)

    def make_inputs(rows):
        qkv = torch.randn(rows, 3 * heads * head_dim).to(dtype)
        positions = torch.randint(1 << 23, (rows, 1), dtype=torch.int32)
        frequencies = 1e4 ** -(torch.arange(half)[None] / half)
        return [qkv[:, : heads * head_dim], torch.randn(1, head_dim), positions, frequencies]

    return b.build(), make_inputs


def silu_gate(dtype, width):
    b = Builder()
    gate, up = b.load(0, width), b.load(0, width, start=width)
    silu = b.apply(Opcode.MUL, gate, b.apply(Opcode.SIGMOID, gate))
    b.store(b.apply(Opcode.MUL, silu, up), dtype)
    return b.build(), lambda rows: [torch.randn(rows, 2 * width).to(dtype)]


def soft_cap(dtype, width):
    b = Builder()
    capped = b.apply(Opcode.TANH, b.apply(Opcode.DIV, b.load(0, width), 30.0))
    b.store(b.apply(Opcode.MUL, capped, 30.0), torch.float32)
    return b.build(), lambda rows: [(20 * torch.randn(rows, width)).to(dtype)]


def router(dtype, count, chosen):
    b = Builder()
    logits = b.load(0, count)
    ids = b.reduce(Opcode.TOPK, logits, chosen)
    best = b.add(Opcode.TAKE, chosen, ids, argument=int(logits[0]), count=count)
    weights = b.apply(Opcode.EXP, b.apply(Opcode.SUB, best, b.reduce(Opcode.REDUCE_MAX, best)))
    weights = b.apply(Opcode.DIV, weights, b.reduce(Opcode.REDUCE_SUM, weights))
    scales = b.add(Opcode.LOOKUP, chosen, ids, argument=1, count=count)
    b.store(ids, torch.int32)
    b.store(b.apply(Opcode.MUL, weights, scales), torch.float32)
    return b.build(), lambda rows: [torch.randn(rows, count).to(dtype), torch.randn(1, count)]


def expert_sum(dtype, chosen, width):
    b = Builder()
    outputs, weights = b.load(0, chosen * width).reshape(chosen, width), b.load(1, chosen)
    weighted = b.apply(Opcode.MUL, outputs, weights[:, None])
    b.store(b.reduce(Opcode.REDUCE_SUM, weighted.T), dtype)

    def make_inputs(rows):
        return [torch.randn(rows, chosen * width).to(dtype), torch.rand(rows, chosen)]

    return b.build(), make_inputs
