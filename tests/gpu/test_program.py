"""The kernels that the GPU generates for row programs, against the reference."""

import math

import numpy as np
import pytest
import torch

from stoker.ops.gpu import program as gpu_program
from stoker.ops.gpu.program_codegen import generate_kernel
from stoker.ops.interface.program import Opcode
from tests.ops import programs
from tests.support import layer_programs
from tests.support.layer_programs import Builder

LAYERS = [
    ("add_and_norm", 2100),
    ("norm_and_rope", 3, 20),
    ("silu_gate", 37),
    ("soft_cap", 5000),
    ("router", 37, 5),
    ("router", 2500, 2),
    ("expert_sum", 3, 4500),
    ("expert_sum", 17, 150),
]
SPECIAL = [0, 1e-30, 1e-8, 1e-3, 0.7, 0.71, 1, 15, 30, 80, 3e6, math.inf, math.nan]


def run(ops, program, inputs):
    """Run a program on the GPU's operations or the reference's, with tensors on the host."""
    if hasattr(ops, "ops"):
        inputs, ops = list(map(ops.to_device, inputs)), ops.ops
    outputs = ops.run_program(ops.compile_program(program), inputs, len(inputs[0]))
    return [x.cpu() for x in outputs]


def elementwise(opcode, num_operands, width):
    b = Builder()
    b.store(b.apply(opcode, *(b.load(n, width) for n in range(num_operands))), torch.float32)
    return b.build()


@pytest.mark.parametrize("layer", LAYERS, ids=str)
def test_a_layer_is_right_and_has_the_same_bits_in_any_batch(ops, reference, close, dtype, layer):
    program, make_inputs = getattr(layer_programs, layer[0])(getattr(torch, dtype), *layer[1:])
    inputs = make_inputs(3)

    outputs = run(ops, program, inputs)

    for ours, theirs in zip(outputs, run(reference, program, inputs), strict=True):
        assert ours.dtype == theirs.dtype
        close(ours, theirs.float())
    alone = run(ops, program, [x[-1:] for x in inputs])
    assert all(map(torch.equal, alone, (x[-1:] for x in outputs)))


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.full) for n in (1, 2))])
def test_a_random_program_agrees_with_the_reference(ops, reference, seed):
    program, inputs = programs.random_program(seed), programs.random_inputs(2)
    ours, theirs = (run(o, program, inputs) for o in (ops, reference))
    for instruction, a, b in zip(program.instructions, ours, theirs, strict=False):
        error = 1e-5 if instruction.opcode in programs.INEXACT else 0
        torch.testing.assert_close(a, b, rtol=error, atol=error, equal_nan=True)


@pytest.mark.parametrize("shape", [(3, 3), (2, 4)])
def test_an_input_that_is_too_small_is_refused(ops, shape):
    with pytest.raises(ValueError, match="Input 1 of a row program is too small"):
        run(ops, elementwise(Opcode.ADD, 2, 4), [torch.ones(3, 4), torch.ones(shape)])


@pytest.mark.parametrize("opcode", programs.FUNCTIONS, ids=str)
def test_a_function_is_accurate_from_tiny_arguments_to_infinity(ops, reference, opcode):
    x = torch.tensor([SPECIAL, [-value for value in SPECIAL]])
    ours, theirs = (run(o, elementwise(opcode, 1, len(SPECIAL)), [x]) for o in (ops, reference))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("opcode", [*programs.BINARY, Opcode.WHERE], ids=str)
def test_arithmetic_is_exact(ops, reference, opcode):
    values = torch.tensor([0, -1, 3, 7, 21, math.inf, -math.inf, math.nan])
    inputs = [
        *(x.contiguous() for x in torch.meshgrid(values, values, indexing="ij")),
        values[None],
    ]
    program = elementwise(opcode, 3 if opcode is Opcode.WHERE else 2, len(values))
    ours, theirs = (run(o, program, inputs) for o in (ops, reference))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_nan_spreads_through_a_maximum_and_gives_no_bad_index(ops):
    b = Builder()
    x = b.load(0, 5)
    b.store(b.reduce(Opcode.REDUCE_MAX, x), torch.float32)
    b.store(b.reduce(Opcode.TOPK, x, 5), torch.int32)
    b.store(b.add(Opcode.LOOKUP, 5, x, argument=1, count=3), torch.int32)
    rows = torch.tensor([[1, math.nan, -math.inf, math.inf, -math.nan], [-0.0, 2, 0, 2, -7]])

    maxima, ids, entries = run(ops, b.build(), [rows, torch.tensor([[10, 11, 12]]).int()])

    assert maxima[0].isnan()
    assert maxima[1] == 2
    assert ids.tolist() == [[1, 4, 3, 0, 2], [1, 3, 0, 2, 4]]
    assert entries.tolist() == [[11, 10, 10, 12, 10], [10, 12, 10, 12, 10]]


def test_rows_share_bounded_scratch_memory(ops, monkeypatch):
    program, make_inputs = layer_programs.norm_and_rope(torch.float32, 3, 20)
    inputs, compiled = make_inputs(5), ops.ops.compile_program(program)
    expected = run(ops, program, inputs)
    monkeypatch.setattr(gpu_program, "MAX_SCRATCH_FLOATS", 2 * compiled.scratch_size)

    assert ops.ops._program_grid(compiled, 10**6) == (2, 1)
    assert torch.equal(*run(ops, program, inputs), *expected)


def test_layers_that_differ_only_in_constants_and_columns_share_a_kernel(ops):
    def layer(scale, start):
        b = Builder()
        b.store(b.apply(Opcode.MUL, b.load(0, 4, start)[[3, 1, 0, 2]], scale), torch.float32)
        return ops.ops.compile_program(b.build())

    first, second = layer(0.5, 0), layer(0.25, 2)
    assert first.kernel is second.kernel
    assert first.indices is second.indices
    x = ops.to_device(torch.tensor([[0.0, 0, 4, 8, 12, 16]]))
    assert ops.ops.run_program(second, [x], 1)[0].tolist() == [[4, 2, 1, 3]]


def test_a_kernel_grows_no_faster_than_its_program():
    """Each step reads its input at two places, so fusing them all would double the code."""
    b, num_steps = Builder(), 1000
    x = b.load(0, 8)
    for _ in range(num_steps):
        x = b.apply(Opcode.ADD, x, np.roll(x, 1))
    for _ in range(num_steps):
        x = b.apply(Opcode.ABS, x)
    b.store(x, torch.float32)
    assert generate_kernel(b.build()).text.count("\n") < 10 * num_steps
