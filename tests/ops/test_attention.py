import itertools

import pytest
import torch

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import Batch, PagedKV


@pytest.fixture(params=["bfloat16", "float16", "float32", "fp8"])
def dtype(request):
    return request.param


class Rig:
    """Some sequences' queries, keys and values, and a cache in which their blocks are shuffled."""

    def __init__(self, lengths, kind, group, block_size=16):
        self.kind, self.block_size, self.lengths = kind, block_size, lengths
        self.widths = [kind.heads * kind.head_dim * n for n in (group, 1, 1)]
        self.rows = [torch.randn(length, sum(self.widths)) for length in lengths]
        counts = [-(-length // block_size) for length in lengths]
        self.tables = torch.randperm(sum(counts)).split(counts)

    def cache(self, ops, dtype):
        return ops.cache(self.kind, sum(map(len, self.tables)), self.block_size, dtype)

    def attend(self, ops, cache, spans):
        """Each span is a sequence, a start and a stop."""
        size = self.block_size
        positions = [torch.arange(start, stop) for _, start, stop in spans]
        tables = [self.tables[s] for s, _, _ in spans]
        slots = [t[p // size] * size + p % size for t, p in zip(tables, positions, strict=True)]
        batch = Batch(
            ids=torch.zeros(0),
            positions=torch.cat(positions).int(),
            slots=torch.cat(slots).int(),
            starts=torch.tensor([0, *itertools.accumulate(map(len, positions))]).int(),
            blocks=torch.cat(tables).int(),
            block_starts=torch.tensor([0, *itertools.accumulate(map(len, tables[:-1]))]).int(),
        )
        rows = torch.cat([self.rows[s][start:stop] for s, start, stop in spans])
        return ops.attention(*rows.split(self.widths, 1), cache, batch, self.kind.head_dim**-0.5)

    def all_at_once(self, ops, dtype):
        spans = [(s, 0, length) for s, length in enumerate(self.lengths)]
        return self.attend(ops, self.cache(ops, dtype), spans)


SHAPES = [
    (PagedKV(2, 64), 3, 16),
    (PagedKV(1, 128), 24, 32),
    (PagedKV(3, 20, window=24), 1, 16),
    (PagedKV(1, 80, window=300), 7, 48),
]


@pytest.mark.parametrize(("kind", "group", "block_size"), SHAPES)
def test_attention_agrees_with_the_reference(
    ops, reference, dtype, rounding, kind, group, block_size
):
    rig = Rig([1, 17, 601], kind, group, block_size)
    error = rig.all_at_once(ops, dtype) - rig.all_at_once(reference, dtype)
    assert error.abs().max() < 8 * rounding


@pytest.mark.parametrize(("kind", "group", "block_size"), SHAPES)
def test_chunks_threads_and_stale_keys_change_no_bit(isa, dtype, kind, group, block_size):
    rig = Rig([590], kind, group, block_size)
    whole = rig.all_at_once(CpuOps(isa, 1), dtype)
    ops = CpuOps(isa, 3)
    cache, rows = rig.cache(ops, dtype), rig.rows
    rig.rows = [torch.full_like(rows[0], torch.nan)]
    rig.attend(ops, cache, [(0, 0, 590)])
    rig.rows = rows

    cuts = [0, 1, 2, 9, 16, 17, 250, 255, 256, 257, 258, 500, 511, 512, 513, 588, 589, 590]
    for start, stop in itertools.pairwise(cuts):
        assert torch.equal(rig.attend(ops, cache, [(0, start, stop)]), whole[start:stop]), start


def test_an_fp8_cache_holds_what_torch_rounds_to(ops):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    rig = Rig([1] * 4, PagedKV(1, 256), 1)
    values = torch.stack([codes, codes * 1.04, codes * 1.0625, codes * 0.7])
    for rows, value in zip(rig.rows, values, strict=True):
        rows[0, 512:] = value
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(rig.all_at_once(ops, "fp8"), expected)


@pytest.mark.parametrize("part", [1, 2])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_key_or_value_reaches_only_the_rows_that_see_it(ops, dtype, part, bad):
    rig = Rig([40], PagedKV(1, 32), 1)
    clean = rig.all_at_once(ops, dtype)
    rig.rows[0][21].split(rig.widths)[part][:] = bad

    out = rig.all_at_once(ops, dtype)

    assert torch.equal(out[:21], clean[:21])
    assert out[21:].isnan().all()
