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
def test_silu_mul(ops, reference, width, scale):
    x = strided(40, 2 * width, scale)
    assert_close(ops.silu_mul(x), reference.silu_mul(x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("width", WIDTHS)
def test_add_and_take(ops, width):
    a, b, rows = strided(40, width), strided(40, width), torch.tensor([39, 0, 7, 7]).int()
    assert torch.equal(ops.add(a, b), a + b)
    assert torch.equal(ops.take(a, rows), a[rows])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("head_dim", "pairs"), [(64, 32), (128, 32), (20, 5)])
def test_rope(ops, reference, head_dim, pairs, interleaved):
    positions = torch.tensor([0, 1, 77, 131071]).int()
    frequencies, x = 1e4 ** -(torch.arange(pairs) / pairs), strided(4, 3 * head_dim)
    expected, found = (
        each.rotate(x, head_dim, each.angles(positions, frequencies, 1.2), interleaved)
        for each in (reference, ops)
    )
    assert_close(found, expected)
