"""Caches, attention, MLA and the gated delta rule on the C++ kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.config import CacheDtype
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, float_ptr, int_ptr, matrix_view, require
from stoker.ops.interface.caches import (
    CacheKind,
    DeltaState,
    IndexKeys,
    LatentRows,
    stored_as,
)
from stoker.ops.interface.forward_batch import Batch
from stoker.ops.interface.mixing import DeltaWeights, MixingOps


class _Cache(NamedTuple):
    """One layer's cache, in the layout of csrc/layer_kernels.h."""

    spec: Any
    native: Any
    group_id: int
    blocks: Tensor  # The same memory, as `cache_blocks` returns it.

    def paged_batch(self, batch: Batch) -> tuple[int, int, int, int, int]:
        """The fields of the kernels' PagedBatch, with this cache's block tables."""
        block_ids, seq_offsets = batch.tables[self.group_id]
        return (
            batch.starts.numel() - 1,
            int_ptr(batch.starts),
            int_ptr(batch.positions),
            int_ptr(block_ids),
            int_ptr(seq_offsets),
        )


class CpuMixing(CpuBase, MixingOps):
    """The cache operations on the C++ kernels."""

    def cache(
        self, kind: CacheKind, pool: int, units: int, block_size: int, dtype: CacheDtype
    ) -> _Cache:
        require(block_size % _kernels.PANEL == 0, "a block size that is not whole panels")
        count = units if isinstance(kind, DeltaState) else units * block_size
        num_bytes = count * self.cache_bytes(kind, dtype)
        native = _native_cache(kind, self._reserve(num_bytes), block_size, dtype)
        words = torch.frombuffer(self._memory[-1], dtype=torch.int32, count=num_bytes // 4)
        return _Cache(kind, native, pool, words.view(units, -1))

    def cache_units(self, cache: _Cache) -> Tensor:
        return cache.blocks

    def cache_bytes(self, kind: CacheKind, dtype: CacheDtype) -> int:
        return _native_cache(kind, 0, 0, dtype).bytes

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: _Cache, batch: Batch, scale: float
    ) -> Tensor:
        heads, head_dim, window = cache.spec
        shape = (batch.positions.numel(), heads * head_dim)
        fits = k.shape == v.shape == shape and q.shape[0] == shape[0]
        require(fits and q.shape[1] % shape[1] == 0, "heads that do not fit the cache")
        out = self._buffers.new(*q.shape)
        self._dispatcher.attention(
            matrix_view(q),
            matrix_view(k),
            matrix_view(v),
            cache.native,
            cache.paged_batch(batch),
            int_ptr(batch.horizons),
            window or 0,
            scale,
            out.data_ptr(),
        )
        return out

    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, cache: _Cache, batch: Batch, count: int
    ) -> Tensor:
        rows = batch.positions.numel()
        head_dim = cache.spec.head_dim
        heads = weights.shape[1]
        fits = k.shape == (rows, head_dim) and q.shape == (len(weights), heads * head_dim)
        require(fits and len(q) == rows, "heads that do not fit the cache")
        out = self._buffers.new(rows, count).view(torch.int32)
        self._dispatcher.indexer_topk(
            matrix_view(q),
            matrix_view(k),
            matrix_view(weights),
            cache.native,
            cache.paged_batch(batch),
            int_ptr(out),
            count,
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
        rows = batch.positions.numel()
        kv_lora_rank, rope_dim = cache.spec
        heads = absorbed.shape[1] // kv_lora_rank
        require(
            latents.shape == (rows, kv_lora_rank)
            and keys.shape == (rows, rope_dim)
            and absorbed.shape == (rows, heads * kv_lora_rank)
            and len(queries) == rows
            and queries.shape[1] >= heads * rope_dim,
            "heads that do not fit the cache",
        )
        out = self._buffers.new(*absorbed.shape)
        self._dispatcher.mla_attention(
            matrix_view(absorbed),
            matrix_view(queries),
            matrix_view(latents),
            matrix_view(keys),
            0 if chosen is None else int_ptr(chosen),
            0 if chosen is None else chosen.shape[1],
            cache.native,
            cache.paged_batch(batch),
            scale,
            matrix_view(out),
        )
        return out

    def delta_rule(
        self, inputs: Tensor, rates: Tensor, weights: DeltaWeights, cache: _Cache, batch: Batch
    ) -> Tensor:
        assert batch.states
        rows = batch.positions.numel()
        spec: DeltaState = cache.spec
        read_slots, write_slots = batch.states
        fits = inputs.shape == (rows, spec.channels) and rates.shape == (rows, 2 * spec.value_heads)
        require(fits, "heads that do not fit the state")
        out = self._buffers.new(rows, spec.value_heads * spec.value_dim)
        self._dispatcher.gated_delta_rule(
            matrix_view(inputs),
            matrix_view(rates),
            float_ptr(weights.filter),
            float_ptr(weights.speeds),
            float_ptr(weights.step_bias),
            cache.native,
            read_slots.numel(),
            int_ptr(batch.starts),
            int_ptr(read_slots),
            int_ptr(write_slots),
            matrix_view(out),
        )
        return out


def _native_cache(
    spec: CacheKind, address: int, block_size: int, dtype: CacheDtype
) -> _kernels.KvCache | _kernels.MlaCache | _kernels.RecurrentCache:
    if isinstance(spec, DeltaState):
        return _kernels.RecurrentCache(address, *spec)
    native_dtype = getattr(_kernels.Dtype, stored_as(spec, dtype))
    if isinstance(spec, LatentRows):
        return _kernels.MlaCache(address, native_dtype, block_size, *spec)
    require(spec.head_dim % 2 == 0, "an odd head size")
    if isinstance(spec, IndexKeys):
        return _kernels.KvCache(address, native_dtype, block_size, 1, spec.head_dim, False)
    return _kernels.KvCache(address, native_dtype, block_size, spec.heads, spec.head_dim, True)
