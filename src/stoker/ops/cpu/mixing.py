"""Caches, and the operations that read them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.config import CacheDtype
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, floats, ints, require, view
from stoker.ops.interface.caches import (
    Batch,
    CacheKind,
    DeltaState,
    IndexKeys,
    LatentRows,
    stored_as,
)
from stoker.ops.interface.mixing import DeltaWeights, MixingOps


class _Cache(NamedTuple):
    kind: Any
    native: Any
    pool: int
    units: Tensor

    def paging(self, batch: Batch) -> tuple[int, int, int, int, int]:
        blocks, starts = batch.tables[self.pool]
        count = batch.starts.numel() - 1
        return count, ints(batch.starts), ints(batch.positions), ints(blocks), ints(starts)


class CpuMixing(CpuBase, MixingOps):
    def cache(
        self, kind: CacheKind, pool: int, units: int, block_size: int, dtype: CacheDtype
    ) -> _Cache:
        require(block_size % _kernels.PANEL == 0, "an uneven block")
        count = units if isinstance(kind, DeltaState) else units * block_size
        size = count * self.cache_bytes(kind, dtype)
        native = _native(kind, self._reserve(size), block_size, dtype)
        words = torch.frombuffer(self._memory[-1], dtype=torch.int32, count=size // 4)
        return _Cache(kind, native, pool, words.view(units, -1))

    def cache_units(self, cache: _Cache) -> Tensor:
        return cache.units

    def cache_bytes(self, kind: CacheKind, dtype: CacheDtype) -> int:
        return _native(kind, 0, 0, dtype).bytes

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: _Cache, batch: Batch, scale: float
    ) -> Tensor:
        heads, head_dim, window = cache.kind
        shape = (batch.positions.numel(), heads * head_dim)
        fits = k.shape == v.shape == shape and q.shape[0] == shape[0]
        require(fits and q.shape[1] % shape[1] == 0, "heads that do not fit the cache")
        out = self._buffers.new(*q.shape)
        self._device.attention(
            *(view(q), view(k), view(v), cache.native, cache.paging(batch)),
            *(ints(batch.horizons), window or 0, scale, out.data_ptr()),
        )
        return out

    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, cache: _Cache, batch: Batch, count: int
    ) -> Tensor:
        rows, size = batch.positions.numel(), cache.kind.head_dim
        fits = k.shape == (rows, size) and q.shape == (len(weights), weights.shape[1] * size)
        require(fits and len(q) == rows, "heads that do not fit the cache")
        out = self._buffers.new(rows, count).view(torch.int32)
        self._device.choose_keys(
            view(q), view(k), view(weights), cache.native, cache.paging(batch), ints(out), count
        )
        return out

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
        rows, (rank, rope) = batch.positions.numel(), cache.kind
        heads = absorbed.shape[1] // rank
        fits = (latents.shape, keys.shape) == ((rows, rank), (rows, rope))
        fits &= absorbed.shape == (rows, heads * rank) and len(queries) == rows
        require(fits and queries.shape[1] >= heads * rope, "heads that do not fit the cache")
        out = self._buffers.new(*absorbed.shape)
        self._device.latent_attention(
            *(view(absorbed), view(queries), view(latents), view(keys)),
            0 if chosen is None else ints(chosen),
            0 if chosen is None else chosen.shape[1],
            *(cache.native, cache.paging(batch), scale, view(out)),
        )
        return out

    def delta_rule(
        self, inputs: Tensor, rates: Tensor, weights: DeltaWeights, cache: _Cache, batch: Batch
    ) -> Tensor:
        assert batch.states
        rows, kind, (sources, targets) = batch.positions.numel(), cache.kind, batch.states
        fits = (inputs.shape, rates.shape) == ((rows, kind.channels), (rows, 2 * kind.value_heads))
        require(fits, "heads that do not fit the state")
        out = self._buffers.new(rows, kind.value_heads * kind.value_dim)
        self._device.delta_rule(
            *(view(inputs), view(rates), floats(weights.filter), floats(weights.speeds)),
            *(floats(weights.step_bias), cache.native, sources.numel(), ints(batch.starts)),
            *(ints(sources), ints(targets), view(out)),
        )
        return out


def _native(
    kind: CacheKind, address: int, block_size: int, dtype: CacheDtype
) -> _kernels.Cache | _kernels.LatentCache | _kernels.StateCache:
    if isinstance(kind, DeltaState):
        return _kernels.StateCache(address, *kind)
    native = getattr(_kernels.Dtype, stored_as(kind, dtype))
    if isinstance(kind, LatentRows):
        return _kernels.LatentCache(address, native, block_size, *kind)
    require(kind.head_dim % 2 == 0, "an uneven head")
    if isinstance(kind, IndexKeys):
        return _kernels.Cache(address, native, block_size, 1, kind.head_dim, False)
    return _kernels.Cache(address, native, block_size, kind.heads, kind.head_dim, True)
