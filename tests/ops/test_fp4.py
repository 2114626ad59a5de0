"""NVFP4 and MXFP4 weights on the CPU's kernels and on the reference."""

import pytest
import torch

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import MatrixFormat, Ops
from stoker.ops.interface.quantization import MXFP4, NVFP4
from stoker.ops.reference.quantization import dequantize, unpack_qweight
from tests.ops.fp4 import random_fp4
from tests.ops.test_matmul import in_blocks

SPECS = [spec._replace(weight_only=each) for spec in (NVFP4, MXFP4) for each in (True, False)]
each_format = pytest.mark.parametrize("spec", [NVFP4, MXFP4], ids=lambda spec: spec.qtype)
each_spec = pytest.mark.parametrize(
    "spec", SPECS, ids=lambda spec: f"{spec.qtype}-a{32 if spec.weight_only else 8}"
)


def format_of(quantized):
    outputs = len(quantized.scales)
    return MatrixFormat(outputs, quantized.in_features, "float32", ((outputs, quantized.spec),))


def loaded(ops: Ops, *stored):
    matrices = ops.allocate_matrices([format_of(each) for each in stored])
    for matrix, quantized in zip(matrices, stored, strict=True):
        assert ops.load_quantized(matrix, 0, quantized)
    return matrices


def as_multiplied(x, spec):
    """The activations as a matmul of this spec rounds them."""
    if spec.weight_only:
        return x.double()
    absmax = in_blocks(x).abs().amax(-1, keepdim=True)
    q = (in_blocks(x) * torch.full_like(absmax, 127).div(absmax)).round()
    return (q * absmax / 127).flatten(1)[:, : x.shape[1]].double()


def assert_is_product(out, x, floats, spec):
    x, floats = as_multiplied(x, spec), floats.double()
    assert ((out - x @ floats.T).abs() <= 2e-6 * (x.abs() @ floats.abs().T)).all()


@each_format
def test_every_back_end_holds_the_exact_weights_at_their_published_size(ops, reference, spec):
    quantized, floats = random_fp4(spec, 128, 2880)
    codes = unpack_qweight(quantized.qweight, quantized.packing, 4)
    unpacked = quantized._replace(packing="bytes", qweight=codes)
    assert torch.equal(dequantize(quantized), floats)
    for back_end in (ops, reference):
        for table in loaded(back_end, quantized, unpacked):
            assert torch.equal(back_end.embed(table, torch.arange(128).int()), floats)
        bits = 8 * back_end.matrix_bytes(format_of(quantized)) / floats.numel()
        assert bits == pytest.approx(4 + 8 / spec.group_size, rel=0.003)
        assert not back_end.load_quantized(table, 0, unpacked._replace(qweight=codes + 1))


@each_spec
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 16), (70, 48), (64, 360), (130, 2880)])
def test_linear_equals_the_product_of_the_dequantized_operands(ops: Ops, spec, outputs, inputs):
    quantized, floats = random_fp4(spec, outputs, inputs)
    (matrix,) = loaded(ops, quantized)
    for rows in (*range(1, 8), 97):
        x = torch.randn(rows, inputs + 5)[:, 3:-2]
        assert_is_product(ops.linear(x, matrix), x, floats, spec)


@each_format
def test_the_largest_products_do_not_overflow_16_bit_sums(ops: Ops, spec):
    spec = spec._replace(weight_only=False)
    signs = torch.tensor([[0, 0, 0, 0], [1, 1, 1, 1], [0, 0, 1, 1], [1, 1, 0, 0]]).repeat(1, 16)
    quantized, floats = random_fp4(spec, 4, 64, codes=7 + 8 * signs)
    x = 1.0 - 2 * signs
    assert_is_product(ops.linear(x, *loaded(ops, quantized)), x, floats, spec)


@each_spec
def test_a_row_gives_the_same_bits_in_any_batch_on_any_threads(isa, spec):
    (quantized, _), x = random_fp4(spec, 150, 1104), torch.randn(105, 1104)
    one, many = CpuOps(isa, 1), CpuOps(isa, 3)
    whole = one.linear(x, *loaded(one, quantized))
    (matrix,) = loaded(many, quantized)
    for rows in (*range(1, 14), 37, 97):
        assert torch.equal(many.linear(x[3 : 3 + rows], matrix), whole[3 : 3 + rows])


@each_spec
def test_an_input_that_is_not_finite_spoils_only_its_own_row(ops: Ops, spec):
    x = torch.ones(3, 64)
    x[0, 40], x[1, 0] = torch.nan, torch.inf
    out = ops.linear(x, *loaded(ops, random_fp4(spec, 8, 64)[0]))
    assert not out[:2].isfinite().any()
    assert out[2].isfinite().all()


def test_fused_parts_keep_their_own_formats_and_global_scales(ops: Ops):
    """The first two parts share a segment, and every part ends inside a panel."""
    specs = [SPECS[1], SPECS[1], SPECS[2], SPECS[3]]
    parts = [random_fp4(spec, 37, 96) for spec in specs]
    segments = (74, specs[1]), (111, specs[2]), (148, specs[3])
    (matrix,) = ops.allocate_matrices([MatrixFormat(148, 96, "float32", segments)])
    for index, (quantized, _) in enumerate(parts):
        assert ops.load_quantized(matrix, 37 * index, quantized)
    x, bias = torch.randn(9, 96), torch.randn(148)
    out = ops.linear(x, matrix)
    for columns, (quantized, floats) in zip(out.split(37, 1), parts, strict=True):
        assert_is_product(columns, x, floats, quantized.spec)
    assert torch.equal(ops.linear(x, matrix, bias), out + bias)


@pytest.mark.parametrize("width", [37, 700])
def test_one_row_of_fused_parts_has_its_bits_in_a_batch(isa, width):
    """A task's streams skip some parts, and lie side by side in others."""
    ops, specs = CpuOps(isa, 1), [SPECS[1], SPECS[3], SPECS[2], SPECS[1]]
    segments = tuple((width * (index + 1), spec) for index, spec in enumerate(specs))
    (matrix,) = ops.allocate_matrices([MatrixFormat(4 * width, 96, "float32", segments)])
    for index, spec in enumerate(specs):
        assert ops.load_quantized(matrix, width * index, random_fp4(spec, width, 96)[0])
    x = torch.randn(5, 96)
    assert torch.equal(ops.linear(x[:1], matrix), ops.linear(x, matrix)[:1])


@each_spec
def test_stacked_matrices_agree_with_the_reference(ops: Ops, reference: Ops, spec):
    ups, downs = ([random_fp4(spec, *shape)[0] for _ in range(5)] for shape in [(96, 80), (80, 48)])
    x, heads = torch.randn(30, 80), torch.randn(30, 5 * 80)
    topk_weights, topk_ids = torch.rand(30, 5).topk(2)

    def results(back_end):
        up, down = (back_end.stack_matrices(loaded(back_end, *each)) for each in (ups, downs))
        yield back_end.fused_moe(x, topk_ids.int(), topk_weights, up, down)
        yield back_end.grouped_linear(x, topk_ids.int(), up)
        yield back_end.bmm(heads, up)

    for ours, theirs in zip(results(ops), results(reference), strict=True):
        assert (ours - theirs).norm() < (1e-6 if spec.weight_only else 0.02) * theirs.norm()


def test_weights_of_another_format_are_an_exception_and_not_a_crash(ops: Ops):
    nvfp4, mxfp4 = (random_fp4(spec, 8, 64)[0] for spec in (NVFP4, MXFP4))
    (matrix,) = loaded(ops, nvfp4)
    for wrong in (mxfp4, nvfp4._replace(global_scales=None)):
        with pytest.raises(ValueError, match="do not fit"):
            ops.load_quantized(matrix, 0, wrong)
