"""Caches, and the operations that read them."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stoker import system
from stoker.config import CACHE_BYTES, CacheDtype
from stoker.ops.interface.caches import Batch, CacheKind, DeltaState, PagedKV, stored_as
from stoker.ops.interface.mixing import DeltaWeights, MixingOps
from stoker.ops.reference.base import TORCH, ReferenceBase


class _Cache(NamedTuple):
    kind: Any
    data: Tensor  # [blocks, block size, width], or [slots, 1, width]
    pool: int

    def sequences(self, new: Tensor, batch: Batch) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Stores a row for each token. Gives each sequence's tokens, positions held, and rows."""
        size, table = self.data.shape[1], batch.tables[self.pool]
        new = new.clamp(-448, 448) if self.data.dtype == TORCH["fp8"] else new
        window = self.kind.window if isinstance(self.kind, PagedKV) else None
        for ends, first in zip(pairwise(batch.starts.tolist()), table.starts, strict=True):
            tokens, blocks = slice(*ends), table.blocks[first:]
            own = batch.positions[tokens]
            self.data[blocks[own // size], own % size] = new[tokens].to(self.data.dtype)
            held = torch.arange(max(0, int(own[0]) + 1 - window) if window else 0, int(own[-1]) + 1)
            yield tokens, held, self.data[blocks[held // size], held % size].float()


class ReferenceMixing(ReferenceBase, MixingOps):
    def cache(
        self, kind: CacheKind, pool: int, units: int, block_size: int, dtype: CacheDtype
    ) -> _Cache:
        shape = (units, 1 if isinstance(kind, DeltaState) else block_size, _width(kind))
        dtype, count = stored_as(kind, dtype), math.prod(shape)
        memory = system.reserve(count * CACHE_BYTES[dtype])
        return _Cache(
            kind, torch.frombuffer(memory, dtype=TORCH[dtype], count=count).view(shape), pool
        )

    def cache_units(self, cache: _Cache) -> Tensor:
        return cache.data.flatten(1).view(torch.int32)

    def cache_bytes(self, kind: CacheKind, dtype: CacheDtype) -> int:
        return _width(kind) * CACHE_BYTES[stored_as(kind, dtype)]

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: _Cache, batch: Batch, scale: float
    ) -> Tensor:
        (heads, head_dim, window), outs = cache.kind, []
        for tokens, held, rows in cache.sequences(torch.cat([k, v], dim=1), batch):
            keys, values = rows.view(len(rows), 2, heads, head_dim).unbind(1)
            queries = q[tokens].reshape(len(q[tokens]), heads, -1, head_dim)
            scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * scale
            hidden = held > batch.horizons[tokens, None]
            if window:
                hidden |= batch.positions[tokens, None] - held >= window
            weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
            outs.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
        return torch.cat(outs)

    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, cache: _Cache, batch: Batch, count: int
    ) -> Tensor:
        chosen = torch.zeros(len(q), count, dtype=torch.int32)
        for tokens, held, keys in cache.sequences(k, batch):
            products = (q[tokens].reshape(-1, weights.shape[1], k.shape[1]) @ keys.T).relu()
            scores = torch.einsum("qh,qhk->qk", weights[tokens], products)
            scores.masked_fill_(held > batch.positions[tokens, None], -math.inf)
            best = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
            chosen[tokens, : best.shape[1]] = best.sort().values
        return chosen

    def latent_attention(
        self,
        absorbed: Tensor,
        queries: Tensor,
        latents: Tensor,
        keys: Tensor,
        chosen: Tensor | None,
        cache: _Cache,
        batch: Batch,
        scale: float,
    ) -> Tensor:
        (rank, rope), outs = cache.kind, []
        absorbed = absorbed.reshape(len(absorbed), -1, rank)
        q = torch.cat([absorbed, queries.reshape(*absorbed.shape[:2], -1)[..., -rope:]], dim=2)
        for tokens, held, rows in cache.sequences(torch.cat([latents, keys], dim=1), batch):
            positions = batch.positions[tokens, None]
            hidden = held > positions
            if chosen is not None:
                picks = chosen[tokens].long().clamp(0, len(held) - 1)
                passed_over = torch.ones_like(hidden).scatter(1, picks, False)
                hidden |= passed_over & (positions >= chosen.shape[1])
            scores = (q[tokens] @ rows.T * scale).masked_fill(hidden[:, None], -math.inf)
            outs.append((scores.softmax(-1) @ rows[:, :rank]).flatten(1))
        return torch.cat(outs)

    def delta_rule(
        self, inputs: Tensor, rates: Tensor, weights: DeltaWeights, cache: _Cache, batch: Batch
    ) -> Tensor:
        assert batch.states
        kind, slots, outs = cache.kind, cache.data[:, 0], []
        past, keys = (kind.taps - 1) * kind.channels, kind.key_heads * kind.key_dim
        strengths, steps = rates[:, :, None].chunk(2, dim=1)
        steps = functional.softplus(steps + weights.step_bias[:, None])
        strengths, decays = strengths.sigmoid(), (-weights.speeds[:, None] * steps).exp()

        def unit_heads(x: Tensor) -> Tensor:
            x = x.view(kind.key_heads, -1)
            x = x * (x.square().sum(1, keepdim=True) + 1e-6).rsqrt()
            return x.repeat_interleave(kind.value_heads // kind.key_heads, dim=0)

        for ends, source in zip(pairwise(batch.starts.tolist()), batch.states.sources, strict=True):
            kept = slots[source].clone() if source >= 0 else torch.zeros_like(slots[0])
            history = kept[:past].view(kind.taps - 1, kind.channels)
            state = kept[past:].view(kind.value_heads, kind.key_dim, kind.value_dim)
            for row in range(*ends):
                window = torch.cat([history, inputs[row : row + 1]])
                mixed, history = functional.silu((window * weights.filter).sum(0)), window[1:]
                q, k = unit_heads(mixed[:keys]), unit_heads(mixed[keys : 2 * keys])
                state = state * decays[row, :, None]
                v = mixed[2 * keys :].view(kind.value_heads, -1)
                change = (v - torch.einsum("hkv,hk->hv", state, k)) * strengths[row]
                state = state + k[:, :, None] * change[:, None]
                outs.append(torch.einsum("hkv,hk->hv", state, q).flatten() * kind.key_dim**-0.5)
                if (target := batch.states.targets[row]) >= 0:
                    slots[target] = torch.cat([history.flatten(), state.flatten()])
        return torch.stack(outs)


def _width(kind: CacheKind) -> int:
    if isinstance(kind, DeltaState):
        return (kind.taps - 1) * kind.channels + kind.value_heads * kind.key_dim * kind.value_dim
    return 2 * kind.heads * kind.head_dim if isinstance(kind, PagedKV) else sum(kind)
