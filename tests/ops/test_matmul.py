"""The CPU's matmul, weight packing and quantization while loading."""

import pytest
import torch

from stoker.intmath import round_up
from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.interface import MatrixFormat, Ops


def packed(ops: Ops, weight, dtype):
    (matrix,) = ops.allocate_matrices([MatrixFormat(*weight.shape, dtype)])
    for first in range(0, len(weight), 37):  # These start inside a panel.
        ops.load_rows(matrix, first, weight[first : first + 37])
    return matrix


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (70, 38), (192, 960), (130, 1502)])
def test_linear_agrees_with_the_reference(
    ops: Ops, reference: Ops, dtype, rounding, outputs, inputs
):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    ours, theirs = packed(ops, weight, dtype), packed(reference, weight, dtype)
    for rows in (*range(1, 9), 13, 97, 200):
        x = torch.randn(rows, inputs + 5)[:, 3:-2]
        bound = rounding * (x.abs() @ weight.abs().T + bias.abs())
        assert (
            (ops.linear(x, ours, bias) - reference.linear(x, theirs, bias)).abs() <= bound
        ).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8", "int4"])
@pytest.mark.parametrize("shape", [(150, 1100), (1430, 552)])  # The second suits the 12-row kernel.
def test_a_row_gives_the_same_bits_in_any_batch_on_any_threads(isa, dtype, shape):
    weight, x = torch.randn(shape), torch.randn(205, shape[1])
    one, many = CpuOps(isa, 1), CpuOps(isa, 5)
    whole = one.linear(x, packed(one, weight, dtype))
    matrix = packed(many, weight, dtype)
    for rows in (*range(1, 38), 96, 97, 200):
        assert torch.equal(many.linear(x[3 : 3 + rows], matrix), whole[3 : 3 + rows])
    for rows in (1, 2):  # With few threads, a task has the most streams.
        assert torch.equal(one.linear(x[:rows], packed(one, weight, dtype)), whole[:rows])


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_are_rounded_as_torch_rounds_them(ops: Ops, dtype, stored):
    sizes = 2.0 ** torch.randint(-30, 18, (100, 64))  # Includes float16 subnormals and overflows.
    weight = (torch.randn(100, 64) * sizes).to(stored)
    weight[0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    ids = torch.randperm(100).int()

    found = ops.embed(packed(ops, weight, dtype), ids)

    expected = weight.to(getattr(torch, dtype))[ids].float()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def in_blocks(x):
    padding = round_up(x.shape[1], 32) - x.shape[1]
    return torch.nn.functional.pad(x, (0, padding)).unflatten(1, (-1, 32))


def dequantized(ops: Ops, matrix: _kernels.PackedMatrix):
    return ops.embed(matrix, torch.arange(matrix.outputs).int())


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (70, 38), (192, 960), (130, 1502)])
@pytest.mark.parametrize("extreme", [False, True])
def test_integer_matmul_equals_that_of_the_quantized_operands(
    ops: Ops, dtype, outputs, inputs, extreme
):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    if extreme:  # Every product at its largest, where 16-bit sums would overflow.
        weight = torch.ones(outputs, inputs)
        weight[:, ::32] = -1
    matrix = packed(ops, weight, dtype)
    weight = dequantized(ops, matrix).double()
    for rows in (*range(1, 9), 13, 97):
        if extreme:
            x = torch.randn(rows, 1).expand(-1, inputs).contiguous()
        else:
            x = torch.randn(rows, inputs)
        absmax = in_blocks(x).abs().amax(-1, keepdim=True)
        q = (in_blocks(x) * torch.full_like(absmax, 127).div(absmax)).round()
        rounded_x = (q * absmax / 127).flatten(1)[:, :inputs].double()
        error = ops.linear(x, matrix, bias) - (rounded_x @ weight.T + bias)
        assert (error.abs() <= 2e-6 * (rounded_x.abs() @ weight.abs().T + 1)).all()


def test_integer_weights_are_close_and_small(ops: Ops):
    weight = torch.distributions.StudentT(6).sample((200, 1024)) * torch.rand(200, 1)
    blocks = in_blocks(weight)
    # The baseline, as in Q4_0: each block's largest value becomes -8, with a 16-bit scale.
    step = (blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8).half().float()
    baseline = ((blocks / step).round().clamp(-8, 7) * step).flatten(1)

    eight, four = (
        dequantized(ops, packed(ops, weight, dtype)) - weight for dtype in ("int8", "int4")
    )

    assert (eight.abs() <= weight.abs().amax(1, keepdim=True) / 253.9).all()
    assert four.square().mean() < 0.75 * (baseline - weight).square().mean()
    assert ops.matrix_bytes(MatrixFormat(1024, 1024, "int4")) * 8 / 1024**2 < 4.54


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_zeros_constants_and_nan_survive_quantization(ops: Ops, dtype):
    weight, x = torch.zeros(3, 64), torch.ones(4, 64)
    weight[1], weight[2, 5] = 0.5, torch.nan
    x[1], x[2, 40], x[3, 0] = 0, torch.nan, torch.inf

    out = ops.linear(x, packed(ops, weight, dtype))

    torch.testing.assert_close(out[:2, :2], torch.tensor([[0.0, 32], [0, 0]]), atol=0.2, rtol=0)
    assert out[:, 2].isnan().all()
    assert not out[2:].isfinite().any()


def test_a_mistaken_shape_is_an_exception_and_not_a_crash(ops: Ops):
    matrix = packed(ops, torch.randn(8, 8), "float32")
    with pytest.raises(ValueError, match="do not fit"):
        ops.linear(torch.randn(1, 6), matrix)
    with pytest.raises(ValueError, match="float32"):
        ops.linear(torch.randn(1, 8).half(), matrix)


def test_a_captured_step_replays_on_new_inputs(ops: Ops):
    matrix, x = packed(ops, torch.randn(40, 40), "float32"), torch.randn(3, 40)

    def step():
        return ops.add(x, ops.linear(ops.linear(x, matrix), matrix))

    _, replay = ops.capture(step)
    x.normal_()

    assert torch.equal(replay().clone(), step())
