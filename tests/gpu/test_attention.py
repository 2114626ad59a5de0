"""The GPU's attention, MLA, indexer and gated delta rule, against the reference."""

from itertools import pairwise

import pytest
import torch

from stoker.ops.gpu import attention
from stoker.ops.interface import (
    GatedDeltaWeights,
    IndexSpec,
    KVSpec,
    MLASpec,
    RecurrentSpec,
    StateSlots,
)
from tests.ops import fp8
from tests.ops.paging import Paging
from tests.support.simulated_gpu import ON_GPU

SHAPES = [
    (KVSpec(2, 64), 3, 16),
    (KVSpec(1, 128), 24, 32),
    (KVSpec(3, 20, sliding_window=24), 1, 16),
    (KVSpec(1, 256, sliding_window=70), 2, 48),
    (KVSpec(1, 20, sliding_window=40, is_chunked=True), 3, 16),
]
LATENTS = [(MLASpec(64, 16), 8), (MLASpec(40, 6), 35)]
STATES = [
    RecurrentSpec(1, 2, 128, 32, 4),
    RecurrentSpec(3, 3, 10, 37, 2),
    RecurrentSpec(1, 2, 8, 4, 1),
]
LONG = 1000 if ON_GPU else 100


class PagedInputs(Paging):
    """Paged inputs for the GPU and the reference, rounded to the model's dtype."""

    def __init__(self, lengths, spec, widths, cast=lambda x: x, block_size=16):
        super().__init__(lengths, spec, widths, block_size)
        self.rows, self.cast = [cast(rows).float() for rows in self.rows], cast
        self.last = [(sequence, stop - 1, stop) for sequence, _, stop in self.full_chunks]

    def run(self, ops, name, cache, ranges, *more, before=(), change=lambda batch: None):
        inputs = [self.cast(x) if hasattr(ops, "ops") else x for x in self.inputs(ranges)]
        change(batch := self.batch(ranges))
        return getattr(ops, name)(*inputs, *before, cache, batch, *more)


def heads(lengths, spec, group, *more):
    return PagedInputs(
        lengths, spec, [spec.num_kv_heads * spec.head_dim * n for n in (group, 1, 1)], *more
    )


def latents(lengths, spec, count, *more):
    return PagedInputs(
        lengths, spec, [count * spec.kv_lora_rank, count * (spec.rope_dim + 4), *spec], *more
    )


@pytest.mark.parametrize(("spec", "group", "block_size"), SHAPES)
def test_attention(ops, reference, cast, close, dtype, spec, group, block_size):
    case = heads([1, 17, LONG // (1 + group // 10)], spec, group, cast, block_size)
    cache, truth = case.cache(ops, dtype), case.cache(reference, dtype)
    for ranges in (case.full_chunks, case.last, case.last[2:]):  # Fewer rows get more KV splits.
        close(
            *(
                case.run(o, "attention", c, ranges, 0.1)
                for o, c in ((ops, cache), (reference, truth))
            )
        )


@pytest.mark.parametrize(
    ("window", "softcap", "has_sinks"), [(None, 2.0, False), (None, 0.0, True), (24, 30.0, True)]
)
def test_a_soft_cap_and_sinks(ops, reference, cast, close, dtype, window, softcap, has_sinks):
    case = heads([2, LONG], KVSpec(2, 20, window), 2, cast)
    sinks = torch.tensor([3, -1, 0.5, -torch.inf]) if has_sinks else None
    pairs = [(o, case.cache(o, dtype)) for o in (ops, reference)]
    for ranges in (case.full_chunks, case.last[1:]):  # The second is split.
        close(*(case.run(o, "attention", c, ranges, 0.5, softcap, sinks) for o, c in pairs))


@pytest.mark.parametrize("window", [None, 24])
def test_image_tokens_attend_bidirectionally(ops, reference, window):
    case = heads([90], KVSpec(1, 32, window), 2)
    ours, theirs = (
        case.run(
            o,
            "attention",
            case.cache(o, "float32"),
            case.full_chunks,
            0.2,
            change=lambda b: b.last_visible[20:70].fill_(69),
        )
        for o in (ops, reference)
    )
    assert (ours - theirs).abs().max() < 1e-5


@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_fp8_cache_holds_what_torch_rounds_to(ops, as_bytes):
    ops.take_fp8_as_bytes(as_bytes)
    values = fp8.every_code([1, 3e-30, 5e33])
    assert torch.equal(values_read_back(ops, values), fp8.rounded(values))


def test_an_fp8_cache_stays_within_the_range_of_float16(ops):
    values = torch.tensor([[0], [3 * 2**-24], [65504], [-65504]]).repeat(1, 16).half()
    assert values_read_back(ops, values)[:, 0].tolist() == [0, 3 * 2**-24, 61440, -61440]


def values_read_back(ops, values):
    case = heads([1] * len(values), KVSpec(1, values.shape[1]), 1, lambda x: x.to(values.dtype))
    for rows, value in zip(case.rows, values, strict=True):
        rows[0, -len(value) :] = value
    return case.run(ops, "attention", case.cache(ops, "fp8"), case.full_chunks, 0.1)


@pytest.mark.parametrize(("spec", "make_rig"), fp8.SPECS)
@pytest.mark.parametrize("octaves", [(12, -9), (-9, 12)], ids=str)
def test_each_token_and_head_of_an_fp8_cache_has_its_own_scales(
    invariant, reference, cast, close, spec, make_rig, octaves
):
    case = make_rig(spec, 20, octaves, PagedInputs)
    case.rows, case.cast = [cast(case.rows[0]).float()], cast
    latent = isinstance(spec, MLASpec)
    name, before = ("mla_attention", [None]) if latent else ("attention", [])
    cache = case.cache(invariant, "fp8")
    whole = case.run(invariant, name, cache, case.full_chunks, 0.2, before=before)
    assert torch.equal(case.run(invariant, name, cache, case.last, 0.2, before=before), whole[-1:])

    fp8.round_cached_parts(case)
    close(
        whole,
        case.run(
            reference, name, case.cache(reference, "float32"), case.full_chunks, 0.2, before=before
        ),
    )


@pytest.mark.parametrize("stored", ["float16", "fp8"])
@pytest.mark.parametrize(
    ("part", "bad"), [(1, torch.nan), (1, torch.inf), (2, torch.nan), (2, -torch.inf)]
)
def test_a_bad_key_or_value_reaches_only_the_rows_that_see_it(ops, stored, part, bad):
    case = heads([40], KVSpec(1, 32), 1, torch.Tensor.half)
    clean = case.run(ops, "attention", cache := case.cache(ops, stored), case.full_chunks, 0.1)
    case.rows[0][21].split(case.widths)[part][:] = bad

    out = case.run(ops, "attention", cache, case.full_chunks, 0.1)

    assert torch.equal(out[:21], clean[:21])
    assert out[21:].isnan().all()
    assert case.run(ops, "attention", cache, case.last, 0.1).isnan().all()


@pytest.mark.parametrize(("spec", "group", "block_size"), SHAPES[::3])
def test_chunks_change_no_bit_of_invariant_attention(
    invariant, cast, dtype, spec, group, block_size
):
    case = heads([LONG], spec, group, cast, block_size)
    whole = case.run(invariant, "attention", case.cache(invariant, dtype), case.full_chunks, 0.1)
    cache = case.cache(invariant, dtype)
    for start, stop in pairwise([0, 1, 17, 64, 65, LONG - 1, LONG]):
        found = case.run(invariant, "attention", cache, [(0, start, stop)], 0.1)
        assert torch.equal(found, whole[start:stop]), start


def choose(ops, case, cache, ranges, count):
    chosen = case.run(ops, "indexer_topk", cache, ranges, count)
    return chosen.masked_fill(torch.arange(count) > case.batch(ranges).positions[:, None], 0)


def test_the_indexer_chooses_as_the_reference_does(ops, reference, cast, dtype, monkeypatch):
    monkeypatch.setattr(attention, "MAX_INDEXER_SCORES", 7 * 21)
    case = PagedInputs([3, 21], IndexSpec(20), [3 * 20, 20, 3], cast)
    case.rows = [rows.round() for rows in case.rows]  # Exact in any precision, with ties.
    ours, theirs = (
        choose(o, case, case.cache(o, dtype), case.full_chunks, 12) for o in (ops, reference)
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(("spec", "count"), LATENTS)
@pytest.mark.parametrize(("best", "stored"), [(None, None), (40, "fp8")])
def test_mla_attention(ops, reference, cast, close, dtype, spec, count, best, stored):
    case, index = (
        latents([2, LONG], spec, count, cast),
        PagedInputs([2, LONG], IndexSpec(8), [32, 8, 4]),
    )
    keys, truth = index.cache(reference, dtype), case.cache(reference, stored or dtype)
    case.run(reference, "mla_attention", truth, [(1, 0, LONG - 4)], 0.1, before=[None])
    choose(reference, index, keys, index.full_chunks, 1)
    cache = case.cache(ops, stored or dtype)
    cache.blocks.copy_(truth.blocks)
    for ranges in ([(0, 0, 2), (1, 36, 42), (1, LONG - 4, LONG)], case.last[1:]):
        chosen = [best and choose(reference, index, keys, ranges, best)]
        pairs = (ops, cache), (reference, truth)
        close(*(case.run(o, "mla_attention", c, ranges, 0.1, before=chosen) for o, c in pairs))


class Recurrent(PagedInputs):
    def __init__(self, lengths, spec, *more):
        super().__init__(lengths, spec, [spec.conv_dim, 2 * spec.num_v_heads], *more)
        rates = torch.rand(2, spec.num_v_heads)
        self.weights = GatedDeltaWeights(torch.randn(spec.conv_kernel_size, spec.conv_dim), *rates)

    def step(self, ops, slots, ranges, sources, targets):
        """`targets` maps rows to slots."""

        def change(batch):
            rows = [targets.get(row, -1) for row in range(len(batch.input_ids))]
            batch.state_slots = StateSlots(torch.tensor(sources).int(), torch.tensor(rows).int())

        return self.run(
            ops, "gated_delta_rule", slots, ranges, before=[self.weights], change=change
        )


@pytest.mark.parametrize("spec", STATES)
def test_the_delta_rule_goes_on_from_any_slot_with_the_same_bits(ops, reference, cast, close, spec):
    case = Recurrent([7], spec, cast)
    slots, truth = (o.allocate_cache(spec, 0, 3, 16, "float32") for o in (ops, reference))
    whole = case.step(ops, slots, case.full_chunks, [-1], {0: 0, 3: 1})
    close(whole, case.step(reference, truth, case.full_chunks, [-1], {}))

    again = case.step(ops, slots, [(0, 1, 2), (0, 4, 6)], [0, 1], {0: 0, 1: 1, 2: 2})
    assert torch.equal(again, whole[[1, 4, 5]])
    again = case.step(ops, slots, [(0, 6, 7), (0, 2, 3), (0, 5, 6)], [2, 0, 1], {})
    assert torch.equal(again, whole[[6, 2, 5]])


@pytest.mark.parametrize("name", ["attention", "mla_attention", "indexer_topk"])
def test_a_block_may_lie_beyond_32_bits_of_its_cache(ops, name):
    case, more, before = {
        "attention": (heads([20], KVSpec(1, 32), 1, torch.Tensor.half), 0.1, []),
        "mla_attention": (latents([20], MLASpec(48, 16), 2, torch.Tensor.half), 0.1, [None]),
        "indexer_topk": (PagedInputs([20], IndexSpec(64), [64, 64, 1], torch.Tensor.half), 18, []),
    }[name]
    near = case.run(ops, name, case.cache(ops, "float16"), case.full_chunks, more, before=before)
    case.tables = [table + 2**21 for table in case.tables]
    cache = ops.allocate_cache(case.kind, 0, 2**21 + 2, 16, "float16")
    cache.data[-2:] = 0
    far = case.run(ops, name, cache, case.full_chunks, more, before=before)
    assert torch.equal(far[18:], near[18:])
    assert cache.data[-2:].any()


def test_a_state_may_lie_beyond_32_bits_of_its_cache(ops):
    case = Recurrent([3], spec := RecurrentSpec(1, 1, 16, 16, 2))
    far = 2**31 // (ops.cache_bytes(spec, "float32") // 4) + 1
    slots = ops.allocate_cache(spec, 0, far + 1, 16, "float32")
    whole = case.step(ops, slots, case.full_chunks, [-1], {1: far})
    assert torch.equal(case.step(ops, slots, [(0, 2, 3)], [far], {}), whole[2:])
    assert slots.data[far].any()
