"""The FP8 KV cache, on the CPU kernels and on the reference."""

import pytest
import torch

from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.interface import IndexSpec, KVSpec, MLASpec, Ops
from stoker.ops.reference import ReferenceOps
from tests.ops import fp8
from tests.ops.paging import Paging


@pytest.fixture(params=[*_kernels.supported_isas(), "reference"])
def ops(request):
    torch.manual_seed(0)
    return ReferenceOps(1) if request.param == "reference" else CpuOps(request.param, 2)


def attend(ops: Ops, rig: Paging, dtype):
    return attend_to(ops, rig, rig.cache(ops, dtype), rig.full_chunks)


def attend_to(ops: Ops, rig: Paging, cache, chunks):
    if isinstance(rig.kind, MLASpec):
        return ops.mla_attention(*rig.inputs(chunks), None, cache, rig.batch(chunks), 0.2)
    return ops.attention(*rig.inputs(chunks), cache, rig.batch(chunks), 0.2)


def assert_same(ops: Ops, found, expected):
    assert (found - expected).norm() <= (0 if isinstance(ops, CpuOps) else 1e-5) * expected.norm()


def values_read_back(ops: Ops, values):
    rig = Paging([1] * len(values), KVSpec(1, values.shape[1]), [values.shape[1]] * 3)
    for rows, value in zip(rig.rows, values, strict=True):
        rows[0, -len(value) :] = value
    return attend(ops, rig, "fp8")


def test_the_cache_holds_what_torch_rounds_to_at_any_magnitude(ops: Ops):
    values = fp8.every_code([1, 3e-30, 2**-20, 1e4, 5e33])
    assert torch.equal(values_read_back(ops, values), fp8.rounded(values))


def test_the_extremes_of_float32_stay_finite(ops: Ops):
    values = torch.tensor([[0.0], [1e-44], [3.4e38], [-3.4e38]]).repeat(1, 16)
    assert values_read_back(ops, values)[:, 0].tolist() == [0, 0, 7 * 2.0**125, -7 * 2.0**125]


@pytest.mark.parametrize(("spec", "make_rig"), fp8.SPECS)
@pytest.mark.parametrize("octaves", [(0, 0), (16, -20), (-20, 16)], ids=str)
def test_each_token_and_head_has_its_own_scales(ops: Ops, spec, make_rig, octaves):
    rig: Paging = make_rig(spec, 300, octaves)
    found, unquantized = attend(ops, rig, "fp8"), attend(ops, rig, "bfloat16")
    assert (found - unquantized).norm() < 0.05 * unquantized.norm()

    fp8.round_cached_parts(rig)
    assert_same(ops, found, attend(ops, rig, "bfloat16"))


@pytest.mark.parametrize(("spec", "make_rig"), fp8.SPECS)
def test_a_copied_block_keeps_its_scales(ops: Ops, spec, make_rig):
    rig: Paging = make_rig(spec, 50, (16, -20))
    source, target = rig.cache(ops, "fp8"), rig.cache(ops, "fp8")
    whole = attend_to(ops, rig, source, rig.full_chunks)
    ops.cache_blocks(target).copy_(ops.cache_blocks(source).flip(0))
    rig.tables = [3 - rig.tables[0]]
    assert_same(ops, attend_to(ops, rig, target, [(0, 49, 50)]), whole[49:])


def test_the_scales_take_two_bytes_for_each_head_or_mla_row(ops: Ops):
    specs = [KVSpec(8, 128), MLASpec(512, 64), IndexSpec(128)]
    assert [ops.cache_bytes(spec, "fp8") for spec in specs] == [8 * 258, 578, 256]
    for spec in specs:
        blocks = ops.cache_blocks(ops.allocate_cache(spec, 0, 3, 32, "fp8"))
        assert blocks.shape == (3, 32 * ops.cache_bytes(spec, "fp8") // 4)
