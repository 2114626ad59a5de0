"""Caches, and the operations that read them. Sequences with equally many rows go together."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stoker.config import CACHE_BYTES, CacheDtype
from stoker.ops.interface.caches import Batch, CacheKind, DeltaState, LatentRows, PagedKV, stored_as
from stoker.ops.interface.mixing import DeltaWeights, MixingOps
from stoker.ops.reference import fp8
from stoker.ops.reference.base import SLAB_FLOATS, TORCH, ReferenceBase


class Pages(NamedTuple):
    kind: Any
    data: Tensor  # [blocks, block size, width], or [slots + 1, 1, width]
    pool: int
    units: Tensor  # As `cache_units` gives them.
    # In FP8, [blocks, scales of a token, block size]. In memory each block's follow its data.
    exponents: Tensor | None

    def places(self, batch: Batch, sequences: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        (blocks, starts), size = batch.tables[self.pool], self.data.shape[1]
        return blocks[starts[sequences] + positions // size], positions % size

    def write(self, blocks: Tensor, offsets: Tensor, rows: Tensor) -> None:
        if self.exponents is None:
            self.data[blocks, offsets] = rows.to(self.data.dtype)
            return
        values, exponents = zip(*map(fp8.quantize, self._scaled_parts(rows)), strict=True)
        self.data[blocks, offsets] = torch.cat([part.flatten(-2) for part in values], dim=-1)
        self.exponents[blocks, :, offsets] = torch.cat(exponents, dim=-1)

    def read(self, blocks: Tensor, offsets: Tensor) -> Tensor:
        rows = self.data[blocks, offsets]
        if self.exponents is None:
            return rows.float()
        exponents = self.exponents[blocks, :, offsets].chunk(2, dim=-1)
        parts = map(fp8.dequantize, self._scaled_parts(rows), exponents)
        return torch.cat([part.flatten(-2) for part in parts], dim=-1)

    def _scaled_parts(self, rows: Tensor) -> list[Tensor]:
        """Keys and values, or latents and rotated keys, each as [..., heads, width]."""
        if isinstance(self.kind, LatentRows):
            return [part[..., None, :] for part in rows.split(list(self.kind), dim=-1)]
        return [part.unflatten(-1, (self.kind.heads, -1)) for part in rows.chunk(2, dim=-1)]


class ReferenceMixing(ReferenceBase, MixingOps):
    def cache(
        self, kind: CacheKind, pool: int, units: int, block_size: int, dtype: CacheDtype
    ) -> Pages:
        # The spare slot takes the states that nobody wants.
        units, rows = (units + 1, 1) if isinstance(kind, DeltaState) else (units, block_size)
        memory = self.card.allocate(units * rows * self.cache_bytes(kind, dtype)).view(units, -1)
        scales = _scale_count(kind, dtype)
        data_bytes = memory.shape[1] - rows * scales
        data = memory[:, :data_bytes].view(TORCH[stored_as(kind, dtype)]).view(units, rows, -1)
        exponents = memory[:, data_bytes:].view(units, scales, rows) if scales else None
        return Pages(kind, data, pool, memory.view(torch.int32), exponents)

    def cache_units(self, cache: Pages) -> Tensor:
        return cache.units

    def cache_bytes(self, kind: CacheKind, dtype: CacheDtype) -> int:
        return _width(kind) * CACHE_BYTES[stored_as(kind, dtype)] + _scale_count(kind, dtype)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Pages, batch: Batch, scale: float
    ) -> Tensor:
        (heads, head_dim, window), out = cache.kind, q.new_empty(q.shape)
        new, query_heads = torch.cat([k, v], dim=1), q.shape[1] // head_dim
        for rows, held, stored in self._read(cache, new, batch, query_heads, window):
            keys, values = stored.unflatten(2, (2, heads, head_dim)).unbind(2)
            queries = q[rows].unflatten(2, (heads, -1, head_dim))
            scores = torch.einsum("sqhgd,skhd->shgqk", queries, keys) * scale
            hidden = held > batch.horizons[rows][..., None]
            if window:
                hidden |= batch.positions[rows][..., None] - held >= window
            weights = scores.masked_fill(hidden[:, None, None], -math.inf).softmax(-1)
            out[rows] = torch.einsum("shgqk,skhd->sqhgd", weights, values).flatten(2)
        return out

    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, cache: Pages, batch: Batch, count: int
    ) -> Tensor:
        chosen, heads = q.new_zeros(len(q), count, dtype=torch.int32), weights.shape[1]
        for rows, held, keys in self._read(cache, k, batch, heads):
            products = torch.einsum("sqhd,skd->sqhk", q[rows].unflatten(2, (heads, -1)), keys)
            scores = torch.einsum("sqh,sqhk->sqk", weights[rows], products.relu())
            scores = scores.masked_fill(held > batch.positions[rows][..., None], -math.inf)
            best = scores.argsort(dim=2, descending=True, stable=True)[..., :count].sort().values
            chosen[rows] = functional.pad(best.int(), (0, count - best.shape[2]))
        return chosen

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
        (rank, rope), out = cache.kind, absorbed.new_empty(absorbed.shape)
        absorbed = absorbed.unflatten(1, (-1, rank))
        q = torch.cat([absorbed, queries.unflatten(1, (absorbed.shape[1], -1))[..., -rope:]], dim=2)
        new = torch.cat([latents, keys], dim=1)
        for rows, held, stored in self._read(cache, new, batch, q.shape[1]):
            positions = batch.positions[rows][..., None]
            hidden = held > positions
            if chosen is not None:
                picks = chosen[rows].long().clamp(0, held.shape[2] - 1)
                passed_over = torch.ones_like(hidden).scatter(2, picks, False)
                hidden |= passed_over & (positions >= chosen.shape[1])
            scores = torch.einsum("sqhd,skd->sqhk", q[rows], stored) * scale
            weights = scores.masked_fill(hidden[:, :, None], -math.inf).softmax(-1)
            out[rows] = torch.einsum("sqhk,skd->sqhd", weights, stored[..., :rank]).flatten(2)
        return out

    def delta_rule(
        self, inputs: Tensor, rates: Tensor, weights: DeltaWeights, cache: Pages, batch: Batch
    ) -> Tensor:
        assert batch.states
        kind, slots = cache.kind, cache.data[:, 0]
        past, keys = (kind.taps - 1) * kind.channels, kind.key_heads * kind.key_dim
        strengths, steps = rates[:, :, None].chunk(2, dim=1)
        steps = functional.softplus(steps + weights.step_bias[:, None])
        strengths, decays = strengths.sigmoid(), (-weights.speeds[:, None] * steps).exp()
        out = inputs.new_empty(len(inputs), kind.value_heads * kind.value_dim)

        def unit_heads(x: Tensor) -> Tensor:
            x = x.unflatten(1, (kind.key_heads, -1))
            x = x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt()
            return x.repeat_interleave(kind.value_heads // kind.key_heads, dim=1)

        for rows, sequences, _, _ in self._groups(batch, None, lambda *_: slots.shape[1], None):
            sources = batch.states.sources[sequences]
            kept = slots[sources[:, 0] % len(slots)].masked_fill(sources < 0, 0)
            history = kept[:, :past].unflatten(1, (kind.taps - 1, kind.channels))
            state = kept[:, past:].unflatten(1, (kind.value_heads, kind.key_dim, kind.value_dim))
            for row in rows.unbind(1):
                self._tick()
                window = torch.cat([history, inputs[row][:, None]], dim=1)
                mixed, history = functional.silu((window * weights.filter).sum(1)), window[:, 1:]
                q, k = unit_heads(mixed[:, :keys]), unit_heads(mixed[:, keys : 2 * keys])
                state = state * decays[row][..., None]
                v = mixed[:, 2 * keys :].unflatten(1, (kind.value_heads, -1))
                change = (v - torch.einsum("shkv,shk->shv", state, k)) * strengths[row]
                state = state + k[..., None] * change[:, :, None]
                out[row] = torch.einsum("shkv,shk->shv", state, q).flatten(1) * kind.key_dim**-0.5
                left = torch.cat([history.flatten(1), state.flatten(1)], dim=1)
                slots[batch.states.targets[row] % len(slots)] = left
        return out

    def _read(
        self, cache: Pages, new: Tensor, batch: Batch, heads: int, window: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Stores a row for each token. Gives rows [s, q], positions [s, 1, k] and their rows."""
        cache.write(*cache.places(batch, batch.owners, batch.positions), new)
        width = cache.data.shape[2]
        most = max(1, SLAB_FLOATS // (heads * max(span.stop for span in batch.spans)))

        def floats(rows: int, keys: int) -> int:
            return keys * (width + rows * heads)

        for rows, sequences, held, last in self._groups(batch, most, floats, window):
            self._tick()
            # Past its end a sequence repeats its last row, since what lies there may be NaN.
            stored = cache.read(*cache.places(batch, sequences, held.minimum(last)))
            yield rows, held[:, None], stored

    def _groups(
        self, batch: Batch, most: int | None, floats: Callable[[int, int], int], window: int | None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Runs of at most so many rows: those rows, their sequence, its positions, and its last."""
        runs: dict[int, list[tuple[int, int, int, int]]] = defaultdict(list)
        firsts = accumulate(map(len, batch.spans), initial=0)
        for sequence, (span, row) in enumerate(zip(batch.spans, firsts, strict=False)):
            for at in range(0, len(span), most or len(span)):
                begin = max(0, span[at] + 1 - window) if window else 0
                runs[len(span[at:][:most])].append((row + at, sequence, begin, span[-1]))
        for count, alike in runs.items():
            alike.sort(key=lambda run: run[2] - run[3])  # The longest first.
            while alike:
                keys = alike[0][3] + 1 - alike[0][2]
                together = max(1, SLAB_FLOATS // floats(count, keys))
                facts, alike = self.card.upload(torch.tensor(alike[:together])), alike[together:]
                rows, sequences, begins, lasts = facts.chunk(4, dim=1)
                steps = torch.arange(max(count, keys), device=facts.device)
                yield rows + steps[:count], sequences, begins + steps[:keys], lasts


def _scale_count(kind: CacheKind, dtype: CacheDtype) -> int:
    """For one token."""
    if stored_as(kind, dtype) != "fp8":
        return 0
    return 2 * kind.heads if isinstance(kind, PagedKV) else 2


def _width(kind: CacheKind) -> int:
    if isinstance(kind, DeltaState):
        return (kind.taps - 1) * kind.channels + kind.value_heads * kind.key_dim * kind.value_dim
    return 2 * kind.heads * kind.head_dim if isinstance(kind, PagedKV) else sum(kind)
