"""The operations that read caches."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from stoker.ops.gpu.base import HOPPER, REGISTERS, TILE, GpuBase, covering, parts, stride
from stoker.ops.gpu.kernels import attention, delta, pages, ranking
from stoker.ops.interface import Batch, DeltaWeights, LatentRows
from stoker.ops.reference.mixing import Pages, ReferenceMixing

MOST_SPLITS = 64
SCORE_FLOATS = 1 << 26  # Of the indexer, at once.
STATE_COLUMNS = 16  # So few that one warp holds them, and its sums need no shared memory.


class GpuMixing(GpuBase, ReferenceMixing):
    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Pages, batch: Batch, scale: float
    ) -> Tensor:
        if cache.exponents is None:
            self._write(cache, batch, k, v)
        else:
            self._write_fp8(cache, batch, k, v)
        (heads, size, window), sequences = cache.kind, len(batch.starts) - 1
        group, wide = q.shape[1] // k.shape[1], covering(size, 16)
        decoding = len(q) == sequences and not self.invariant
        tall = min(covering(group, 16), 64) if decoding else 64 if self.invariant else 128
        tile = self._attention_tile(tall, wide, q.dtype, cache)

        def attend(out: Tensor, sums: Tensor | None, splits: int) -> None:
            self.launch(
                attention.attend, (len(q) * group // tile["BM"] + sequences, heads, splits),
                q, self._readable(cache.data), cache.exponents, out, sums,
                batch.starts, batch.positions, batch.horizons, *batch.tables[cache.pool],
                sequences, stride(q), scale * math.log2(math.e),
                HEADS=heads, GROUP=group, DIM=size, WINDOW=window or 0, PAGE=cache.data.shape[1],
                BD=wide, **tile,
            )  # fmt: skip

        return self._in_splits(attend, q, size, sequences * heads if decoding else None)

    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, cache: Pages, batch: Batch, count: int
    ) -> Tensor:
        self._write(cache, batch, k)
        (rows, heads), size, longest = weights.shape, k.shape[1], batch.longest
        out, most = q.new_empty(rows, count, dtype=torch.int32), max(1, SCORE_FLOATS // longest)
        scores = q.new_empty(min(rows, most), longest, dtype=torch.float32)
        for first in range(0, rows, most):
            some = min(most, rows - first)
            self.launch(
                attention.index_scores, (some, 1, self._splits(some)),
                q, weights, self._readable(cache.data), scores, *_paging(cache, batch),
                first, longest, stride(q), stride(weights),
                HEADS=heads, DIM=size, COUNT=count, PAGE=cache.data.shape[1],
                BD=covering(size, 16), BM=covering(heads, 16), BN=64, num_stages=2,
            )  # fmt: skip
            self.launch(
                ranking.best, (some,), scores, out, None, batch.positions, first, 0, longest, count,
                WIDE=2 * TILE, num_warps=8, maxnreg=REGISTERS,
            )  # fmt: skip
        return out

    def latent_attention(
        self,
        absorbed: Tensor,
        queries: Tensor,
        latents: Tensor,
        keys: Tensor,
        chosen: Tensor | None,
        cache: Pages,
        batch: Batch,
        scale: float,
    ) -> Tensor:
        (rank, rope), rows = cache.kind, len(absorbed)
        if cache.exponents is None:
            self._write(cache, batch, latents)
            self._write(cache, batch, keys, first=rank)
        else:
            self._write_fp8(cache, batch, latents, keys)
        heads, exact = absorbed.shape[1] // rank, absorbed.dtype == torch.float32
        tall = 16 if exact or heads <= 16 or cache.data.itemsize == 1 else 32

        def attend(out: Tensor, sums: Tensor | None, splits: int) -> None:
            self.launch(
                attention.attend_latents, (rows, parts(heads, tall), splits),
                absorbed, queries, chosen, self._readable(cache.data), cache.exponents, out, sums,
                *_paging(cache, batch), stride(absorbed), stride(queries),
                scale * math.log2(math.e),
                HEADS=heads, QUERY=queries.shape[1] // heads, RANK=rank, ROPE=rope,
                COUNT=0 if chosen is None else chosen.shape[1], PAGE=cache.data.shape[1],
                BD=covering(rank, 16), BR=covering(rope, 16), BM=tall, BN=16 if exact else 32,
                num_warps=8, num_stages=1 if exact else 2, maxnreg=REGISTERS,
            )  # fmt: skip

        programs = None if self.invariant else rows * parts(heads, tall)
        return self._in_splits(attend, absorbed, rank, programs)

    def delta_rule(
        self, inputs: Tensor, rates: Tensor, weights: DeltaWeights, cache: Pages, batch: Batch
    ) -> Tensor:
        assert batch.states
        kind, rows, (sources, targets) = cache.kind, len(inputs), batch.states
        mixed = inputs.new_empty(inputs.shape, dtype=torch.float32)
        past = mixed.new_empty(len(sources), kind.taps, kind.channels)
        self._by_tiles(
            delta.convolve, rows, kind.channels, inputs, weights.filter, cache.data, mixed, past,
            batch.owners, batch.starts, sources, rows, stride(inputs),
            TAPS=kind.taps, SLOT=cache.data.shape[2],
        )  # fmt: skip
        out = inputs.new_empty(rows, kind.value_heads * kind.value_dim)
        strips = parts(kind.value_dim, STATE_COLUMNS)
        self.launch(
            delta.recur, (len(sources), kind.value_heads, strips),
            mixed, inputs, past, rates, weights.speeds, weights.step_bias, cache.data, out,
            batch.starts, sources, targets, stride(inputs), stride(rates), kind.key_dim**-0.5,
            KEY_HEADS=kind.key_heads, HEADS=kind.value_heads, KEY=kind.key_dim,
            VALUE=kind.value_dim, TAPS=kind.taps, SLOT=cache.data.shape[2],
            BK=covering(kind.key_dim), BV=STATE_COLUMNS,
            SHARE=covering(parts(kind.channels, kind.value_heads * strips)), num_warps=1,
        )  # fmt: skip
        return out

    def _attention_tile(
        self, tall: int, wide: int, dtype: torch.dtype, cache: Pages
    ) -> dict[str, int]:
        """The largest, up to `tall`, that spills no register."""
        fp8, keys, stages, room = cache.data.itemsize == 1, 32, 3, 64 * 128
        if dtype == torch.float32:
            tall, stages = min(tall, 32), 1
        elif self.card.capability >= HOPPER:
            tall, keys = (tall, 64) if wide <= 128 else (min(tall, 64), 32)
            keys = 32 if fp8 and tall == 32 else keys
        elif fp8 or cache.kind.window or wide > 128:
            tall, room = min(tall, max(16, room // wide)), room // 2 if fp8 else room
        warps = 8 if tall * wide > room else 4
        return {
            "BM": tall,
            "BN": keys,
            "num_warps": warps,
            "num_stages": stages,
            "maxnreg": REGISTERS,
        }

    def _write(
        self, cache: Pages, batch: Batch, keys: Tensor, values: Tensor | None = None, first: int = 0
    ) -> None:
        data = cache.data
        self._by_tiles(
            pages.store, *keys.shape, keys, values, data, *_paging(cache, batch),
            len(keys), stride(keys), 0 if values is None else stride(values),
            PAGE=data.shape[1], ROW=data.shape[2], FIRST=first,
        )  # fmt: skip

    def _write_fp8(self, cache: Pages, batch: Batch, keys: Tensor, values: Tensor) -> None:
        assert cache.exponents is not None
        data, scales = cache.data.view(torch.uint8), cache.exponents.shape[1]
        heads = scales // 2
        key, value = keys.shape[1] // heads, values.shape[1] // heads
        tall = max(1, TILE // covering(max(key, value)))
        self.launch(
            pages.store_fp8, (parts(len(keys), tall), heads), keys, values, data, cache.exponents,
            *_paging(cache, batch), len(keys), stride(keys), stride(values),
            PAGE=data.shape[1], ROW=data.shape[2], SCALES=scales, KEY=key, VALUE=value,
            LATENT=isinstance(cache.kind, LatentRows), TALL=tall,
            BK=covering(key), BV=covering(value),
        )  # fmt: skip

    def _splits(self, programs: int) -> int:
        """Of the keys, so that a few programs become enough to fill the card."""
        return min(parts(2 * self.card.cores, programs), MOST_SPLITS)

    def _in_splits(
        self,
        attend: Callable[[Tensor, Tensor | None, int], None],
        like: Tensor,
        size: int,
        programs: int | None,
    ) -> Tensor:
        out, splits = like.new_empty(like.shape), self._splits(programs) if programs else 1
        if splits == 1:
            attend(out, None, 1)
            return out
        sums = out.new_empty(out.numel() // size, splits, dtype=torch.float32)
        pieces, wide = sums.new_empty(*sums.shape, size), min(covering(size), 64)
        attend(pieces, sums, splits)
        self.launch(
            attention.merge, (len(sums), parts(size, wide)), pieces, sums, out, splits,
            DIM=size, TALL=MOST_SPLITS, WIDE=wide,
        )  # fmt: skip
        return out


def _paging(cache: Pages, batch: Batch) -> tuple[Tensor, ...]:
    return batch.owners, batch.positions, *batch.tables[cache.pool]
