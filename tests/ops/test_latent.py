from itertools import pairwise

import pytest
import torch

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import IndexKeys, LatentRows
from tests.ops.paging import Paging

CUTS = [0, 1, 2, 17, 255, 256, 257, 300, 589, 590]
SHAPES = [(LatentRows(64, 16), 8), (LatentRows(40, 6), 19)]


@pytest.fixture(params=["bfloat16", "float16", "float32", "fp8"])
def dtype(request):
    return request.param


def latents(lengths, kind, heads):
    return Paging(lengths, kind, [heads * kind.rank, heads * (kind.rope + 4), *kind])


def attend(ops, rig, cache, spans, chosen=None):
    return ops.latent_attention(*rig.inputs(spans), chosen, cache, rig.batch(spans), 0.1)


def choose(ops, rig, cache, spans, count):
    batch = rig.batch(spans)
    chosen = ops.choose_keys(*rig.inputs(spans), cache, batch, count)
    return chosen.masked_fill(torch.arange(count) > batch.positions[:, None], 0)


@pytest.mark.parametrize(("kind", "heads"), SHAPES)
@pytest.mark.parametrize("count", [None, 70])
def test_latent_attention_agrees_with_the_reference(ops, reference, dtype, kind, heads, count):
    rig, index = latents([1, 301], kind, heads), Paging([1, 301], IndexKeys(8), [32, 8, 4])
    chosen = count and choose(reference, index, index.cache(reference, dtype), rig.whole, count)
    ours, theirs = (
        attend(o, rig, rig.cache(o, dtype), rig.whole, chosen) for o in (ops, reference)
    )
    assert (ours - theirs).abs().max() < 1e-5


def test_the_indexer_chooses_as_the_reference_does(ops, reference, dtype):
    rig = Paging([3, 590], IndexKeys(32), [19 * 32, 32, 19])
    rig.rows = [rows.mul(4).round() for rows in rig.rows]  # Exact in any precision, with ties.
    ours, theirs = (choose(o, rig, rig.cache(o, dtype), rig.whole, 40) for o in (ops, reference))
    assert torch.equal(ours, theirs)


def test_chunks_threads_and_stale_rows_change_no_bit(isa, dtype):
    rig, index = latents([590], *SHAPES[1]), Paging([590], IndexKeys(32), [5 * 32, 32, 5])

    def run(ops, caches, spans):
        return attend(ops, rig, caches[0], spans, choose(ops, index, caches[1], spans, 300))

    one, three = CpuOps(isa, 1), CpuOps(isa, 3)
    whole = run(one, [rig.cache(one, dtype), index.cache(one, dtype)], rig.whole)
    caches, rows = [rig.cache(three, dtype), index.cache(three, dtype)], (rig.rows, index.rows)
    rig.rows, index.rows = ([torch.full_like(each[0], torch.nan)] for each in rows)
    run(three, caches, rig.whole)
    rig.rows, index.rows = rows
    for start, stop in pairwise(CUTS):
        assert torch.equal(run(three, caches, [(0, start, stop)]), whole[start:stop]), start
