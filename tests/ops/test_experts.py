import pytest
import torch
from torch.testing import assert_close

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import Layout, Routing
from tests.ops.cases import ROUTINGS

HIDDEN, WIDTH, EXPERTS = 96, 160, 6


def stacked(ops, weights, kind="bfloat16"):
    matrices = ops.matrices([Layout(*weight.shape, kind) for weight in weights])
    for matrix, weight in zip(matrices, weights, strict=True):
        ops.fill(matrix, 0, weight)
    return ops.stack(matrices)


@pytest.fixture
def mixture(isa):
    """More pairs than one wave holds, and an expert that nobody chooses."""
    shapes = [(EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)]
    weights = [torch.randn(shape).div(10).bfloat16() for shape in shapes]
    for each in weights:
        each[0] = torch.nan
    chosen = torch.rand(400, EXPERTS - 1).topk(3).indices.int() + 1
    return (torch.randn(400, HIDDEN), chosen, torch.rand(400, 3)), weights


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing_agrees_with_the_reference(ops, reference, routing):
    logits, bias = torch.randn(50, 42), torch.randn(42) if routing.sigmoid else None
    assert_close(ops.route(logits, bias, routing), reference.route(logits, bias, routing))


def test_logits_that_are_not_numbers_still_choose_different_experts(ops):
    chosen, _ = ops.route(torch.full((1, 8), torch.nan), None, Routing(3, True, True, 4, 2))
    assert len(set(chosen[0].tolist()) & set(range(8))) == 3


def test_experts_agree_with_the_reference(ops, reference, mixture):
    inputs, weights = mixture
    ours, theirs = (
        o.experts(*inputs, *(stacked(o, each, "float32") for each in weights))
        for o in (ops, reference)
    )
    assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["bfloat16", "int8", "int4"])
def test_a_token_is_the_same_alone_as_in_a_crowd(isa, mixture, kind):
    (inputs, weights), one, three = mixture, CpuOps(isa, 1), CpuOps(isa, 3)
    crowd = three.experts(*inputs, *(stacked(three, each, kind) for each in weights))
    stacks = [stacked(one, each, kind) for each in weights]
    for row in (0, 171, 399):
        alone = one.experts(*(x[row : row + 1] for x in inputs), *stacks)
        assert torch.equal(alone[0], crowd[row])


def test_by_head(ops, reference):
    weights, x = torch.randn(5, 20, 14), torch.randn(300, 5 * 18)
    ours, theirs = (o.by_head(x, stacked(o, weights, "float32")) for o in (ops, reference))
    assert_close(ours, theirs)
