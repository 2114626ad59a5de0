"""The CPU's multi-head latent attention (MLA) and sparse attention indexer."""

from itertools import pairwise

import pytest
import torch

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import IndexSpec, MLASpec, Ops
from tests.ops.paging import Paging

BOUNDARIES = [0, 1, 2, 17, 255, 256, 257, 300, 589, 590]
SHAPES = [(MLASpec(64, 16), 8), (MLASpec(40, 6), 19)]


@pytest.fixture(params=["bfloat16", "float16", "float32", "fp8"])
def dtype(request):
    return request.param


def mla_rig(lengths, spec: MLASpec, heads):
    return Paging(lengths, spec, [heads * spec.kv_lora_rank, heads * (spec.rope_dim + 4), *spec])


def attend(ops: Ops, rig: Paging, cache, chunks, topk_indices=None):
    return ops.mla_attention(*rig.inputs(chunks), topk_indices, cache, rig.batch(chunks), 0.1)


def select(ops: Ops, rig: Paging, cache, chunks, top_k):
    batch = rig.batch(chunks)
    topk_indices = ops.indexer_topk(*rig.inputs(chunks), cache, batch, top_k)
    return topk_indices.masked_fill(torch.arange(top_k) > batch.positions[:, None], 0)


@pytest.mark.parametrize(("spec", "heads"), SHAPES)
@pytest.mark.parametrize("top_k", [None, 70])
def test_mla_agrees_with_the_reference(ops: Ops, reference: Ops, dtype, spec, heads, top_k):
    rig = mla_rig([1, 301], spec, heads)
    index = Paging([1, 301], IndexSpec(8), [32, 8, 4])
    topk_indices = None
    if top_k:
        topk_indices = select(
            reference, index, index.cache(reference, dtype), rig.full_chunks, top_k
        )
    ours, theirs = (
        attend(o, rig, rig.cache(o, dtype), rig.full_chunks, topk_indices) for o in (ops, reference)
    )
    assert (ours - theirs).abs().max() < 1e-5


def test_the_indexer_agrees_with_the_reference(ops: Ops, reference: Ops, dtype):
    rig = Paging([3, 590], IndexSpec(32), [19 * 32, 32, 19])
    rig.rows = [rows.mul(4).round() for rows in rig.rows]  # Exact in any precision, with ties.
    ours, theirs = (
        select(o, rig, rig.cache(o, dtype), rig.full_chunks, 40) for o in (ops, reference)
    )
    assert torch.equal(ours, theirs)


def test_chunks_threads_and_stale_rows_change_no_bit(isa, dtype):
    rig = mla_rig([590], *SHAPES[1])
    index = Paging([590], IndexSpec(32), [5 * 32, 32, 5])

    def run(ops: Ops, caches, chunks):
        return attend(ops, rig, caches[0], chunks, select(ops, index, caches[1], chunks, 300))

    one, three = CpuOps(isa, 1), CpuOps(isa, 3)
    whole = run(one, [rig.cache(one, dtype), index.cache(one, dtype)], rig.full_chunks)
    caches = [rig.cache(three, dtype), index.cache(three, dtype)]
    rows = rig.rows, index.rows
    rig.rows, index.rows = ([torch.full_like(each[0], torch.nan)] for each in rows)
    run(three, caches, rig.full_chunks)
    rig.rows, index.rows = rows
    for start, stop in pairwise(BOUNDARIES):
        assert torch.equal(run(three, caches, [(0, start, stop)]), whole[start:stop]), start
