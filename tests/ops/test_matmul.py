"""The CPU's matmul, weight packing and quantization while loading."""

import psutil
import pytest
import torch

from stoker.intmath import round_up
from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.interface import MatrixFormat, Ops

INTEGERS = ["int8", "int5", "int4"]


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


SHAPES = [(1, 2), (70, 38), large(192, 960), large(130, 1502)]


def packed(ops: Ops, weight, dtype):
    matrix_format = MatrixFormat(*weight.shape, dtype)
    if dtype == "int5":
        matrix_format = MatrixFormat(*weight.shape, "int4", sensitive_outputs=(range(len(weight)),))
    (matrix,) = ops.allocate_matrices([matrix_format])
    for first in range(0, len(weight), 37):  # These start inside a panel.
        ops.load_rows(matrix, first, weight[first : first + 37])
    return matrix


@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
def test_linear_agrees_with_the_reference(
    ops: Ops, reference: Ops, dtype, matmul_rounding, outputs, inputs
):
    weight, bias = torch.randn(outputs, inputs), torch.randn(outputs)
    ours, theirs = packed(ops, weight, dtype), packed(reference, weight, dtype)
    for rows in (*range(1, 9), 13, 97, 200):
        x = torch.randn(rows, inputs + 5)[:, 3:-2]
        bound = matmul_rounding * (x.abs() @ weight.abs().T + bias.abs())
        assert (
            (ops.linear(x, ours, bias) - reference.linear(x, theirs, bias)).abs() <= bound
        ).all()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", *INTEGERS])
@pytest.mark.parametrize("shape", [(70, 100), large((150, 1100)), large((1430, 552))])
def test_a_row_gives_the_same_bits_in_any_batch_on_any_threads(isa, dtype, shape):
    weight, x = torch.randn(shape), torch.randn(205, shape[1])
    one, many = CpuOps(isa, 1), CpuOps(isa, 5)
    whole = one.linear(x, packed(one, weight, dtype))
    matrix = packed(many, weight, dtype)
    many.compress_matrices(tick=lambda: None)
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


def compressible_weights():
    """Matrices that compress well, partly and not at all, with every special value."""
    usual = torch.randn(200, 1102) / 50
    usual[5, :6] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 1e-40, 3e38])
    sparse = torch.randn(64, 96) * (torch.rand(64, 96) < 0.5)
    any_bits = torch.randint(-(2**15), 2**15, (1000, 34), dtype=torch.int16).view(torch.bfloat16)
    scales = [torch.randn(128, 64) * scale for scale in (1e-37, 1, 3e37)]
    return [each.bfloat16() for each in (any_bits, sparse, usual, torch.ones(1, 2), *scales)]


def test_compression_changes_no_weight_and_no_product(ops: Ops):
    weights = compressible_weights()
    formats = [MatrixFormat(*each.shape, "bfloat16") for each in weights]
    matrices = ops.allocate_matrices([MatrixFormat(70, 64, "int8"), *formats])[1:]
    inputs = [torch.randn(30, each.shape[1]) for each in weights]

    def results():
        for matrix, x in zip(matrices, inputs, strict=True):
            yield dequantized(ops, matrix).view(torch.int32)
            for rows in (1, 2, 3, 7, 30):
                yield ops.linear(x[:rows], matrix).nan_to_num().view(torch.int32)

    for matrix, weight in zip(matrices, weights, strict=True):
        ops.load_rows(matrix, 0, weight)
    expected = list(results())
    ops.compress_matrices(tick=lambda: None)

    assert all(map(torch.equal, results(), expected))


@pytest.mark.large
def test_compression_gives_back_a_fifth_of_the_memory():
    isa = _kernels.supported_isas()[0]
    ops = CpuOps(isa, 2)
    rows = torch.distributions.StudentT(6).sample((1024, 2048)).bfloat16()
    matrices = ops.allocate_matrices([MatrixFormat(*rows.shape, "bfloat16")] * 32)
    for matrix in matrices:
        ops.load_rows(matrix, 0, rows)
    before = psutil.Process().memory_info().rss

    ops.compress_matrices(tick=lambda: None)

    assert before - psutil.Process().memory_info().rss > 0.2 * len(matrices) * rows.nbytes


def in_blocks(x):
    padding = round_up(x.shape[1], 32) - x.shape[1]
    return torch.nn.functional.pad(x, (0, padding)).unflatten(1, (-1, 32))


def dequantized(ops: Ops, matrix: _kernels.PackedMatrix):
    return ops.embed(matrix, torch.arange(matrix.outputs).int())


def quantized_activations(ops: Ops, x, dtype):
    """The int8 values, with their scales, that a matmul with such weights makes of `x`."""
    absmax = in_blocks(x).abs().amax(-1, keepdim=True)
    if dtype == "int8":  # Its scales depend on the instruction set, and may be up to 3 times wider.
        rounded = ops.linear(x, packed(ops, torch.eye(x.shape[1]), dtype))
        assert (in_blocks(rounded - x).abs() <= 1.43 * absmax / 127).all()
        return rounded.double()
    q = (in_blocks(x) * torch.full_like(absmax, 127).div(absmax)).round()
    return (q * absmax / 127).flatten(1)[:, : x.shape[1]].double()


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize(("outputs", "inputs"), SHAPES)
@pytest.mark.parametrize("kind", ["random", "constant", "parallel"])
def test_integer_matmul_equals_that_of_the_quantized_operands(
    ops: Ops, dtype, outputs, inputs, kind
):
    weight, bias, x = torch.randn(outputs, inputs), torch.randn(outputs), torch.randn(97, inputs)
    # In the other two, 16-bit sums are as near to overflowing as they can be.
    if kind == "constant":
        weight = torch.ones(outputs, inputs)
        weight[:, ::32] = -1
        x = torch.randn(97, 1).expand(-1, inputs).contiguous()
    elif kind == "parallel":
        block = torch.randn(outputs, 32).sign() * (torch.rand(outputs, 32) < torch.rand(outputs, 1))
        block[:, 0] = 1
        weight = block.repeat(1, inputs // 32 + 1)[:, :inputs].contiguous()
        x = weight.repeat(97, 1)[:97] * torch.randn(97, 1)
    matrix = packed(ops, weight, dtype)
    weight, rounded_x = dequantized(ops, matrix).double(), quantized_activations(ops, x, dtype)
    expected = rounded_x @ weight.T + bias
    bound = 2e-6 * (rounded_x.abs() @ weight.abs().T + 1)
    for rows in (*range(1, 9), 13, 97):
        assert ((ops.linear(x[:rows], matrix, bias) - expected[:rows]).abs() <= bound[:rows]).all()


def test_integer_weights_are_close_and_small(ops: Ops):
    weight = torch.distributions.StudentT(6).sample((200, 1024)) * torch.rand(200, 1)
    blocks = in_blocks(weight)
    # The baseline, as in Q4_0: each block's largest value becomes -8, with a 16-bit scale.
    step = (blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8).half().float()
    baseline = ((blocks / step).round().clamp(-8, 7) * step).flatten(1)

    eight, five, four = (dequantized(ops, packed(ops, weight, each)) - weight for each in INTEGERS)

    steps = weight.abs().amax(1, keepdim=True) / 127
    assert (eight / steps).square().mean() < 1.1 / 12  # Rounding to whole steps gives a twelfth.
    assert five.square().mean() < 0.26 * four.square().mean()
    assert four.square().mean() < 0.75 * (baseline - weight).square().mean()
    assert ops.matrix_bytes(MatrixFormat(1024, 1024, "int4")) * 8 / 1024**2 < 4.54


def test_only_the_sensitive_outputs_of_an_int4_matrix_get_a_fifth_bit(ops: Ops):
    weight, x = torch.randn(200, 96), torch.randn(9, 96)
    parts = {(0, 10): "int5", (10, 70): "int4", (70, 128): "int5", (128, 150): "int5"}
    sensitive = tuple(range(*rows) for rows, dtype in parts.items() if dtype == "int5")
    parts[150, 200] = "int4"
    (matrix,) = ops.allocate_matrices([MatrixFormat(200, 96, "int4", sensitive_outputs=sensitive)])
    for start, stop in parts:
        ops.load_rows(matrix, start, weight[start:stop])
    alone = [packed(ops, weight[start:stop], dtype) for (start, stop), dtype in parts.items()]

    for rows in (1, 9):
        expected = torch.cat([ops.linear(x[:rows], each) for each in alone], dim=1)
        assert torch.equal(ops.linear(x[:rows], matrix), expected)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_zeros_constants_and_nan_survive_quantization(ops: Ops, dtype):
    weight, x = torch.zeros(3, 64), torch.ones(4, 64)
    weight[1], weight[2, 5] = 0.5, torch.nan
    x[1], x[2, 40], x[3, 0] = 0, torch.nan, torch.inf

    out = ops.linear(x, packed(ops, weight, dtype))

    torch.testing.assert_close(out[:2, :2], torch.tensor([[0.0, 32], [0, 0]]), atol=0.4, rtol=0)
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
