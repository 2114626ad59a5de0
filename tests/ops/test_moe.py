"""The CPU's MoE routing, fused experts, and grouped and batched matmuls."""

import pytest
import torch
from torch.testing import assert_close

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import MatrixFormat, Ops, RoutingConfig
from stoker.ops.interface.quantization import QuantizedTensor, QuantSpec
from tests.ops.cases import ROUTINGS

HIDDEN, WIDTH, EXPERTS = 96, 160, 6


def loaded(ops: Ops, weights, weight_format):
    matrices = ops.allocate_matrices(
        [MatrixFormat(*weight.shape, weight_format) for weight in weights]
    )
    for matrix, weight in zip(matrices, weights, strict=True):
        ops.load_rows(matrix, 0, weight)
    return matrices


def stacked(ops: Ops, weights, weight_format="bfloat16"):
    return ops.stack_matrices(loaded(ops, weights, weight_format))


@pytest.fixture
def moe(isa):
    """Inputs with more (token, expert) pairs than one chunk holds, and an unselected NaN expert."""
    shapes = [(EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)]
    weights = [torch.randn(shape).div(10).bfloat16() for shape in shapes]
    for each in weights:
        each[0] = torch.nan
    topk_ids = torch.rand(400, EXPERTS - 1).topk(3).indices.int() + 1
    return (torch.randn(400, HIDDEN), topk_ids, torch.rand(400, 3)), weights


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing_agrees_with_the_reference(ops: Ops, reference: Ops, routing: RoutingConfig):
    logits = torch.randn(50, 42)
    bias = torch.randn(42) if routing.use_sigmoid else None
    assert_close(
        ops.select_experts(logits, bias, routing), reference.select_experts(logits, bias, routing)
    )


def test_nan_logits_still_select_distinct_experts(ops: Ops):
    topk_ids, _ = ops.select_experts(
        torch.full((1, 8), torch.nan), None, RoutingConfig(3, True, True, 4, 2)
    )
    assert len(set(topk_ids[0].tolist()) & set(range(8))) == 3


def test_experts_agree_with_the_reference(ops: Ops, reference: Ops, moe):
    inputs, weights = moe
    ours, theirs = (
        o.fused_moe(*inputs, *(stacked(o, each, "float32") for each in weights))
        for o in (ops, reference)
    )
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("weight_format", ["bfloat16", "int8", "int4"])
def test_a_token_has_the_same_bits_alone_as_in_a_batch(isa, moe, weight_format):
    inputs, weights = moe
    one, three = CpuOps(isa, 1), CpuOps(isa, 3)
    batched = three.fused_moe(*inputs, *(stacked(three, each, weight_format) for each in weights))
    stacks = [stacked(one, each, weight_format) for each in weights]
    for row in (0, 171, 399):
        alone = one.fused_moe(*(x[row : row + 1] for x in inputs), *stacks)
        assert torch.equal(alone[0], batched[row])


@pytest.mark.parametrize("rows", [2, 400])
@pytest.mark.parametrize("inputs_per_row", [1, 3])
def test_grouped_linear_multiplies_by_each_local_expert(
    ops: Ops, reference: Ops, rows, inputs_per_row
):
    weights, x = torch.randn(EXPERTS, 70, HIDDEN), torch.randn(rows, inputs_per_row, HIDDEN)
    topk_ids = torch.rand(rows, EXPERTS + 3).topk(3).indices.int()
    topk_ids[0, :2] = torch.tensor([1, EXPERTS + 2])
    all_weights = torch.cat([torch.zeros(2, 70, HIDDEN), weights, torch.zeros(1, 70, HIDDEN)])
    expected = (all_weights[topk_ids] @ x[..., None]).flatten(1)
    for each in (ops, reference):
        out = each.grouped_linear(x.flatten(1), topk_ids, stacked(each, weights, "float32"), 2)
        assert_close(out, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("weight_format", ["bfloat16", "float16", "int8", "int4"])
def test_grouped_linear_has_the_bits_of_linear(ops: Ops, moe, weight_format):
    (x, topk_ids, _), (weights, _) = moe
    assert_grouped_has_the_bits_of_linear(ops, x, topk_ids, loaded(ops, weights, weight_format))


def assert_grouped_has_the_bits_of_linear(ops: Ops, x, topk_ids, matrices):
    out = ops.grouped_linear(x, topk_ids, ops.stack_matrices(matrices)).unflatten(1, (3, -1))
    by_expert = torch.stack([ops.linear(x, matrix) for matrix in matrices], dim=1)
    assert torch.equal(out, by_expert[torch.arange(len(x))[:, None], topk_ids])


@pytest.mark.parametrize(
    "spec",
    [
        QuantSpec("int4", 32, has_zeros=True, act_order=True),
        QuantSpec("int8", 32, weight_only=False),
        QuantSpec("fp8", 32),
    ],
    ids=lambda spec: spec.qtype,
)
def test_grouped_linear_has_the_bits_of_linear_on_quantized_weights(ops: Ops, moe, spec):
    (x, topk_ids, _), _ = moe
    matrices = ops.allocate_matrices(
        EXPERTS * [MatrixFormat(WIDTH, HIDDEN, "bfloat16", ((WIDTH, spec),))]
    )
    for matrix in matrices:
        qweight = torch.randint(8, (WIDTH, HIDDEN), dtype=torch.int8)
        scales = torch.rand(WIDTH, HIDDEN // spec.group_size)
        zeros = torch.randint(-8, 8, scales.shape, dtype=torch.int8) if spec.has_zeros else None
        perm = torch.randperm(HIDDEN).int() if spec.act_order else None
        quantized = QuantizedTensor(spec, "bytes", HIDDEN, qweight, scales, zeros, perm)
        assert ops.load_quantized(matrix, 0, quantized)
    assert_grouped_has_the_bits_of_linear(ops, x, topk_ids, matrices)


def test_a_captured_grouped_linear_replays_on_other_experts(ops: Ops, moe):
    (x, topk_ids, _), (weights, _) = moe
    experts, selected = stacked(ops, weights), topk_ids[:4].clone()
    _, replay = ops.capture(lambda: ops.grouped_linear(x[:4], selected, experts))
    selected[:] = topk_ids[4:8]
    assert torch.equal(replay().clone(), ops.grouped_linear(x[:4], selected, experts))


def test_bmm_agrees_with_the_reference(ops: Ops, reference: Ops):
    weights, x = torch.randn(5, 20, 14), torch.randn(300, 5 * 18)
    ours, theirs = (o.bmm(x, stacked(o, weights, "float32")) for o in (ops, reference))
    assert_close(ours, theirs)
