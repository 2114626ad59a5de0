"""The CPU's norms, activations, gathers and RoPE."""

from typing import get_args

import pytest
import torch
from torch.testing import assert_close

from stoker.ops.interface import Activation, Ops

WIDTHS = [2, 30, 64, 962]


def strided(rows, width, scale=1.0):
    return (torch.randn(rows, width + 7) * scale)[:, 3:-4]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("runs", [1, 3])
def test_rms_norm(ops: Ops, reference: Ops, width, runs):
    x, weight = strided(40, runs * width, 100), torch.randn(width)
    assert_close(ops.rms_norm(x, weight, 1e-5), reference.rms_norm(x, weight, 1e-5))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("scale", [1, 200])
@pytest.mark.parametrize("activation", get_args(Activation))
def test_activations(ops: Ops, reference: Ops, width, scale, activation):
    x, multiplier = strided(40, width, scale), strided(40, width)
    for inputs in [
        (x, activation),
        (x, activation, multiplier),
        (x[:, :1], activation, multiplier),
    ]:
        assert_close(ops.activate(*inputs), reference.activate(*inputs), rtol=1e-5, atol=1e-5)


def test_gelu_erf_is_accurate_everywhere(ops: Ops):
    x = torch.linspace(-12, 12, 20001)[None]
    exact = torch.nn.functional.gelu(x.double())
    assert_close(ops.activate(x, "gelu_erf").double(), exact, rtol=2e-7, atol=2e-7)
    found = ops.activate(torch.tensor([[torch.inf, -torch.inf, torch.nan]]), "gelu_erf")
    assert_close(found, torch.tensor([[torch.inf, 0, torch.nan]]), equal_nan=True)


@pytest.mark.parametrize("width", WIDTHS[1:])
def test_layer_norm(ops: Ops, reference: Ops, width):
    inputs = strided(40, width) + 3, torch.randn(width), torch.randn(width), 1e-6
    assert_close(ops.layer_norm(*inputs), reference.layer_norm(*inputs))


@pytest.mark.parametrize("width", WIDTHS)
def test_exact_operations(ops: Ops, width):
    a, b = strided(40, width), strided(40, width)
    rows = torch.tensor([39, 0, 7, 7]).int()
    assert torch.equal(ops.add(a, b), a + b)
    assert torch.equal(ops.index_select(a, rows), a[rows])
    assert torch.equal(ops.scale(a, 73.5), a * 73.5)
    perm = torch.randperm(width).int()
    assert torch.equal(ops.permute_columns(a, perm), a[:, perm])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("head_dim", "rope_offset", "pairs"), [(64, 0, 32), (128, 64, 32), (20, 4, 5)]
)
def test_rope(ops: Ops, reference: Ops, head_dim, rope_offset, pairs, interleaved):
    positions = torch.tensor([0, 1, 77, 131071]).int()
    inv_freq = 1e4 ** -(torch.arange(pairs) / pairs)
    x = strided(4, 3 * head_dim)
    expected, found = (
        each.apply_rope(
            x.clone(), head_dim, rope_offset, each.cos_sin(positions, inv_freq, 1.2), interleaved
        )
        for each in (reference, ops)
    )
    assert_close(found, expected)
