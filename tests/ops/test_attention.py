"""The CPU's paged attention, against the reference and against itself."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import KVSpec, Ops
from tests.ops.paging import Paging


@pytest.fixture(params=["bfloat16", "float16", "float32", "fp8"])
def dtype(request):
    return request.param


class Rig(Paging):
    """Some sequences' queries, keys and values."""

    def __init__(self, lengths, spec: KVSpec, queries_per_kv, block_size=16, **options):
        widths = [spec.num_kv_heads * spec.head_dim * n for n in (queries_per_kv, 1, 1)]
        super().__init__(lengths, spec, widths, block_size)
        self.options = options

    def attend(self, ops: Ops, cache, chunks, bidirectional=None):
        batch = self.batch(chunks)
        if bidirectional:
            batch.last_visible[bidirectional] = bidirectional.stop - 1
        return ops.attention(
            *self.inputs(chunks), cache, batch, self.kind.head_dim**-0.5, **self.options
        )

    def all_at_once(self, ops: Ops, dtype):
        return self.attend(ops, self.cache(ops, dtype), self.full_chunks)


SHAPES = [
    (KVSpec(2, 64), 3, 16),
    (KVSpec(1, 128), 24, 32),
    (KVSpec(3, 20, sliding_window=24), 1, 16),
    (KVSpec(1, 80, sliding_window=300), 7, 48),
    (KVSpec(2, 20, sliding_window=24, is_chunked=True), 3, 16),
    (KVSpec(1, 32, sliding_window=256, is_chunked=True), 5, 32),
]


@pytest.mark.parametrize(("spec", "queries_per_kv", "block_size"), SHAPES)
def test_attention_agrees_with_the_reference(
    ops: Ops, reference: Ops, dtype, rounding, spec, queries_per_kv, block_size
):
    rig = Rig([1, 17, 601], spec, queries_per_kv, block_size)
    error = rig.all_at_once(ops, dtype) - rig.all_at_once(reference, dtype)
    assert error.abs().max() < 8 * rounding


@pytest.mark.parametrize(("spec", "queries_per_kv", "block_size"), SHAPES)
def test_chunks_threads_and_stale_keys_change_no_bit(isa, dtype, spec, queries_per_kv, block_size):
    rig = Rig([590], spec, queries_per_kv, block_size)
    whole = rig.all_at_once(CpuOps(isa, 1), dtype)
    ops = CpuOps(isa, 3)
    cache = rig.cache(ops, dtype)
    rows = rig.rows
    rig.rows = [torch.full_like(rows[0], torch.nan)]
    rig.attend(ops, cache, [(0, 0, 590)])
    rig.rows = rows

    boundaries = [0, 1, 2, 9, 16, 17, 250, 255, 256, 257, 258, 500, 511, 512, 513, 588, 589, 590]
    for start, stop in itertools.pairwise(boundaries):
        assert torch.equal(rig.attend(ops, cache, [(0, start, stop)]), whole[start:stop]), start


@pytest.mark.parametrize(
    ("spec", "queries_per_kv", "block_size"),
    [*SHAPES, (KVSpec(2, 16, sliding_window=790), 2, 16), (KVSpec(1, 16), 1, 384)],
)
@pytest.mark.parametrize("threads", [1, 4])  # With more threads, each KV segment is a task.
def test_sequences_with_a_common_prefix_give_the_bits_of_each_alone(
    isa, spec, queries_per_kv, block_size, threads
):
    # Each sequence after the first: the one that it branches from, where, and its length.
    branches = [(0, 768, 780), (0, 384, 800), (2, 768, 792), (0, 0, 300), (0, 768, 1030)]
    branches += [(0, 768, 771)] * 4
    rig = Rig([800, *(length for *_, length in branches)], spec, queries_per_kv, block_size)
    rig.tables = list(rig.tables)
    for sequence, (parent, shared, _) in enumerate(branches, 1):
        rig.rows[sequence][:shared] = rig.rows[parent][:shared]
        rig.tables[sequence][: shared // block_size] = rig.tables[parent][: shared // block_size]
    ops = CpuOps(isa, threads)
    cache = rig.cache(ops, "bfloat16")
    alone = [rig.attend(ops, cache, [chunk])[-3:] for chunk in rig.full_chunks]

    counts = [(sequence, 1 + sequence % 3) for sequence in torch.randperm(len(alone)).tolist()]
    chunks = [(each, len(rig.rows[each]) - count, len(rig.rows[each])) for each, count in counts]

    expected = torch.cat([alone[sequence][-count:] for sequence, count in counts])
    assert torch.equal(rig.attend(ops, cache, chunks), expected)


@pytest.mark.parametrize("option", ["softcap", "sinks"])
def test_a_soft_cap_and_sinks_agree_with_transformers(ops: Ops, reference: Ops, option):
    sinks = torch.tensor([-torch.inf, -200, -1, 0.5, 6, 200])
    options = {"softcap": 1.5} if option == "softcap" else {"sinks": sinks}
    rig = Rig([300], KVSpec(2, 20), 3, **options)
    q, k, v = (x.unflatten(1, (-1, 20)).transpose(0, 1)[None] for x in rig.inputs(rig.full_chunks))
    modeling = modeling_gemma2 if option == "softcap" else modeling_gpt_oss
    module = SimpleNamespace(num_key_value_groups=3, sinks=sinks, training=False)
    mask = torch.full((300, 300), -torch.inf).triu(1)
    expected, _ = modeling.eager_attention_forward(
        module, q, k, v, mask, scaling=20**-0.5, **options
    )

    for each in (ops, reference):
        assert (rig.all_at_once(each, "float32") - expected[0].flatten(1)).abs().max() < 1e-5


def test_with_a_soft_cap_and_sinks_chunks_and_threads_change_no_bit(
    isa, reference: Ops, dtype, rounding
):
    rig = Rig([590], KVSpec(1, 32, sliding_window=300), 3, softcap=2.0, sinks=torch.randn(3) + 4)
    whole = rig.all_at_once(CpuOps(isa, 1), dtype)
    assert (whole - rig.all_at_once(reference, dtype)).abs().max() < 8 * rounding
    ops = CpuOps(isa, 3)
    cache = rig.cache(ops, dtype)
    for start, stop in itertools.pairwise([0, 1, 17, 256, 257, 589, 590]):
        assert torch.equal(rig.attend(ops, cache, [(0, start, stop)]), whole[start:stop]), start


@pytest.mark.parametrize("window", [None, 24])
def test_the_tokens_of_an_image_attend_to_each_other(ops: Ops, reference: Ops, window):
    rig = Rig([300], KVSpec(2, 32, window), 2)
    image = slice(230, 290)
    ours, theirs = (
        rig.attend(o, rig.cache(o, "float32"), rig.full_chunks, image) for o in (ops, reference)
    )
    assert (ours - theirs).abs().max() < 1e-5
    changed = (ours != rig.all_at_once(ops, "float32")).any(1)
    assert changed.nonzero().flatten().tolist() == list(range(230, 289))


@pytest.mark.parametrize("part", [1, 2])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_key_or_value_reaches_only_the_rows_that_attend_to_it(
    ops: Ops, dtype, part, bad
):
    rig = Rig([40], KVSpec(1, 32), 1)
    clean = rig.all_at_once(ops, dtype)
    rig.rows[0][21].split(rig.widths)[part][:] = bad

    out = rig.all_at_once(ops, dtype)

    assert torch.equal(out[:21], clean[:21])
    assert out[21:].isnan().all()
