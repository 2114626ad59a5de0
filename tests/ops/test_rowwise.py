import pytest
import torch
from torch.testing import assert_close

WIDTHS = [2, 30, 64, 962]


def strided(rows, width, scale=1.0):
    return (torch.randn(rows, width + 7) * scale)[:, 3:-4]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("runs", [1, 3])
def test_rms_norm(ops, reference, width, runs):
    x, gain = strided(40, runs * width, 100), torch.randn(width)
    assert_close(ops.rms_norm(x, gain, 1e-5), reference.rms_norm(x, gain, 1e-5))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("scale", [1, 200])
@pytest.mark.parametrize("kind", ["silu", "gelu", "sigmoid"])
def test_activations(ops, reference, width, scale, kind):
    x, times = strided(40, width, scale), strided(40, width)
    for inputs in [(x, kind), (x, kind, times), (x[:, :1], kind, times)]:
        assert_close(ops.activate(*inputs), reference.activate(*inputs), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("width", WIDTHS[1:])
def test_layer_norm(ops, reference, width):
    inputs = strided(40, width) + 3, torch.randn(width), torch.randn(width), 1e-6
    assert_close(ops.layer_norm(*inputs), reference.layer_norm(*inputs))


@pytest.mark.parametrize("width", WIDTHS)
def test_exact_operations(ops, width):
    a, b, rows = strided(40, width), strided(40, width), torch.tensor([39, 0, 7, 7]).int()
    assert torch.equal(ops.add(a, b), a + b)
    assert torch.equal(ops.take(a, rows), a[rows])
    assert torch.equal(ops.scale(a, 73.5), a * 73.5)
    order = torch.randperm(width).int()
    assert torch.equal(ops.columns(a, order), a[:, order])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_dim", "skip", "pairs"), [(64, 0, 32), (128, 64, 32), (20, 4, 5)])
def test_rope(ops, reference, head_dim, skip, pairs, interleaved):
    positions = torch.tensor([0, 1, 77, 131071]).int()
    frequencies, x = 1e4 ** -(torch.arange(pairs) / pairs), strided(4, 3 * head_dim)
    expected, found = (
        each.rotate(
            x.clone(), head_dim, skip, each.angles(positions, frequencies, 1.2), interleaved
        )
        for each in (reference, ops)
    )
    assert_close(found, expected)
