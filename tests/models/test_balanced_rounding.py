"""Rounding to int8 with errors that cancel in each row."""

import pytest
import torch

from stoker.config import DeviceConfig
from stoker.ops import open_device
from stoker.ops.interface import MatrixFormat
from stoker.weights.balanced_rounding import round_balanced


@pytest.fixture(params=[torch.float32, torch.bfloat16])
def rows(request):
    rows = torch.randn(40, 512, generator=torch.Generator().manual_seed(0))
    rows[0], rows[1, 7] = 0, 200
    return rows.to(request.param)


def test_a_row_keeps_its_sum_and_each_weight_stays_within_a_step(rows):
    errors = round_balanced(rows) - rows.float()
    steps = rows.float().abs().amax(1) / 127
    assert (errors.sum(1).abs() <= 0.501 * steps).all()
    assert (errors.abs().amax(1) <= steps).all()


def test_a_row_is_rounded_alike_in_any_chunk(rows):
    assert torch.equal(round_balanced(rows), torch.cat([round_balanced(row[None]) for row in rows]))


@pytest.mark.parametrize("kernels", [None, "reference"])
def test_a_back_end_stores_the_rounded_weights(rows, kernels):
    ops = open_device(DeviceConfig(device_type="cpu", kernels=kernels, num_threads=1))
    rounded = round_balanced(rows)
    (matrix,) = ops.allocate_matrices([MatrixFormat(*rows.shape, "int8")])
    ops.load_rows(matrix, 0, rounded)
    stored = ops.embed(matrix, torch.arange(len(rows), dtype=torch.int32))
    torch.testing.assert_close(stored, rounded, rtol=1e-6, atol=0)
