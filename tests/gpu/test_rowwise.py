"""The GPU's norms, activations, RoPE and MoE routing, against the reference."""

from typing import get_args

import pytest
import torch

from stoker.ops.interface import Activation, RoutingConfig
from tests.ops.cases import ROUTINGS

WIDTHS = [2, 72, 1090]


def strided(rows, width, cast, scale=1.0):
    return cast(torch.randn(rows, width + 7) * scale)[:, 3:-4]


@pytest.mark.parametrize("width", WIDTHS)
def test_norms(ops, reference, cast, close, width):
    x, weight, bias = strided(5, 3 * width, cast, 100), torch.randn(width), torch.randn(width)
    close(ops.rms_norm(x, weight, 1e-5), reference.rms_norm(x.float(), weight, 1e-5))
    x = x[:, :width]
    close(
        ops.layer_norm(x, weight, bias, 1e-6), reference.layer_norm(x.float(), weight, bias, 1e-6)
    )


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", get_args(Activation))
def test_activations(ops, reference, cast, close, width, kind):
    times = strided(3, width, cast)
    for x in (strided(3, width, cast), strided(3, width, cast, 200)):
        close(ops.activate(x, kind), reference.activate(x.float(), kind))
        for gate in (x, x[:, :1].abs()):
            close(
                ops.activate(gate, kind, times),
                reference.activate(gate.float(), kind, times.float()),
            )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_dim", "skip", "pairs"), [(64, 0, 32), (256, 192, 32), (20, 4, 5)])
def test_rope(ops, reference, cast, close, head_dim, skip, pairs, interleaved):
    positions = torch.tensor([0, 1, 77, 131071, 5, 6, 7]).int()
    frequencies, x = 1e4 ** -(torch.arange(pairs) / pairs), strided(7, 3 * head_dim, cast)
    ours, theirs = (
        o.apply_rope(rows, head_dim, skip, o.cos_sin(positions, frequencies, 1.2), interleaved)
        for o, rows in ((ops, x), (reference, x.float()))
    )
    close(ours, theirs)


@pytest.mark.parametrize("routing", ROUTINGS)
def test_routing(ops, reference, routing):
    logits, bias = torch.randn(9, 42), torch.randn(42) if routing.use_sigmoid else None
    torch.testing.assert_close(
        ops.select_experts(logits, bias, routing), reference.select_experts(logits, bias, routing)
    )


def test_logits_that_are_not_numbers_still_choose_different_experts(ops):
    chosen, _ = ops.select_experts(
        torch.full((1, 12), torch.nan), None, RoutingConfig(3, True, True, 4, 2)
    )
    assert len(set(chosen[0].tolist()) & set(range(12))) == 3
