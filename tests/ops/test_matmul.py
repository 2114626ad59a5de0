import pytest
import torch

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import Layout


def packed(ops, weight, dtype):
    (matrix,) = ops.matrices([Layout(*weight.shape, dtype)])
    for first in range(0, len(weight), 37):  # Runs that start inside a panel.
        ops.fill(matrix, first, weight[first : first + 37])
    return matrix


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (70, 38), (192, 960), (130, 1502)])
def test_linear_agrees_with_the_reference(ops, reference, dtype, rounding, outputs, inputs):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    ours, theirs = packed(ops, weight, dtype), packed(reference, weight, dtype)
    for rows in (*range(1, 9), 13, 97, 200):
        x = torch.randn(rows, inputs + 5)[:, 3:-2]
        bound = rounding * (x.abs() @ weight.abs().T + bias.abs())
        assert (
            (ops.linear(x, ours, bias) - reference.linear(x, theirs, bias)).abs() <= bound
        ).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8", "int4"])
@pytest.mark.parametrize("shape", [(150, 1100), (1430, 552)])  # The second suits tall tiles.
def test_a_row_gives_the_same_bits_in_any_batch_on_any_threads(isa, dtype, shape):
    weight, x = torch.randn(shape), torch.randn(205, shape[1])
    one, many = CpuOps(isa, 1), CpuOps(isa, 5)
    whole = one.linear(x, packed(one, weight, dtype))
    matrix = packed(many, weight, dtype)
    for rows in (*range(1, 38), 96, 97, 200):
        assert torch.equal(many.linear(x[3 : 3 + rows], matrix), whole[3 : 3 + rows])


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_are_rounded_as_torch_rounds_them(ops, dtype, stored):
    sizes = 2.0 ** torch.randint(-30, 18, (100, 64))  # Subnormal and overflowing halves too.
    weight = (torch.randn(100, 64) * sizes).to(stored)
    weight[0, :3] = torch.tensor([torch.nan, torch.inf, -0.0])
    ids = torch.randperm(100).int()

    found = ops.embed(packed(ops, weight, dtype), ids)

    expected = weight.to(getattr(torch, dtype))[ids].float()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def in_blocks(x):
    return torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))


def stored(ops, matrix):
    return ops.embed(matrix, torch.arange(matrix.outputs).int())


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 2), (70, 38), (192, 960), (130, 1502)])
@pytest.mark.parametrize("extreme", [False, True])
def test_integer_products_are_those_of_the_rounded_operands(ops, dtype, outputs, inputs, extreme):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    if extreme:  # Every product at its largest, where 16-bit sums would overflow.
        weight = torch.ones(outputs, inputs)
        weight[:, ::32] = -1
    matrix = packed(ops, weight, dtype)
    weight = stored(ops, matrix).double()
    for rows in (*range(1, 9), 13, 97):
        x = (
            torch.randn(rows, 1).expand(-1, inputs).contiguous()
            if extreme
            else torch.randn(rows, inputs)
        )
        top = in_blocks(x).abs().amax(-1, keepdim=True)
        levels = (in_blocks(x) * torch.full_like(top, 127).div(top)).round()
        left = (levels * top / 127).flatten(1)[:, :inputs].double()
        error = ops.linear(x, matrix, bias) - (left @ weight.T + bias)
        assert (error.abs() <= 2e-6 * (left.abs() @ weight.abs().T + 1)).all()


def test_integer_weights_are_close_and_small(ops):
    weight = torch.distributions.StudentT(6).sample((200, 1024)) * torch.rand(200, 1)
    blocks = in_blocks(weight)
    # The plain way: each block's largest value becomes level -8, with a 16-bit scale.
    step = (blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8).half().float()
    plain = ((blocks / step).round().clamp(-8, 7) * step).flatten(1)

    eight, four = (stored(ops, packed(ops, weight, dtype)) - weight for dtype in ("int8", "int4"))

    assert (eight.abs() <= weight.abs().amax(1, keepdim=True) / 253.9).all()
    assert four.square().mean() < 0.75 * (plain - weight).square().mean()
    assert ops.matrix_bytes(Layout(1024, 1024, "int4")) * 8 / 1024**2 < 4.54


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_zeros_constants_and_nan_survive_quantization(ops, dtype):
    weight, x = torch.zeros(3, 64), torch.ones(4, 64)
    weight[1], weight[2, 5] = 0.5, torch.nan
    x[1], x[2, 40], x[3, 0] = 0, torch.nan, torch.inf

    out = ops.linear(x, packed(ops, weight, dtype))

    torch.testing.assert_close(out[:2, :2], torch.tensor([[0.0, 32], [0, 0]]), atol=0.2, rtol=0)
    assert out[:, 2].isnan().all()
    assert not out[2:].isfinite().any()


def test_a_mistaken_shape_is_an_exception_and_not_a_crash(ops):
    matrix = packed(ops, torch.randn(8, 8), "float32")
    with pytest.raises(ValueError, match="do not fit"):
        ops.linear(torch.randn(1, 6), matrix)
    with pytest.raises(ValueError, match="float32"):
        ops.linear(torch.randn(1, 8).half(), matrix)


def test_a_recording_runs_again_on_new_inputs(ops):
    matrix, x = packed(ops, torch.randn(40, 40), "float32"), torch.randn(3, 40)

    def step():
        return ops.add(x, ops.linear(ops.linear(x, matrix), matrix))

    _, replay = ops.record(step)
    x.normal_()

    assert torch.equal(replay().clone(), step())
