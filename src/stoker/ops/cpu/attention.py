"""Caches, attention, MLA and the gated delta rule on the C++ kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stoker.config import CacheDtype
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, float_ptr, int_ptr, matrix_view, require
from stoker.ops.interface.attention import AttentionOps, GatedDeltaWeights
from stoker.ops.interface.forward_batch import ForwardBatch
from stoker.ops.interface.kv_cache import (
    CacheSpec,
    ConvSpec,
    IndexSpec,
    LinearAttentionSpec,
    MLASpec,
    RecurrentSpec,
    storage_dtype,
)


class CpuCache(NamedTuple):
    """One layer's cache, in the layout of csrc/layer_kernels.h."""

    spec: Any
    native: Any
    group_id: int
    blocks: Tensor  # The same memory, as `cache_blocks` returns it.

    def paged_batch(self, batch: ForwardBatch) -> tuple[int, int, int, int, int]:
        """The fields of the kernels' PagedBatch, with this cache's block tables."""
        block_ids, seq_offsets = batch.block_tables[self.group_id]
        return (
            batch.query_start_loc.numel() - 1,
            int_ptr(batch.query_start_loc),
            int_ptr(batch.positions),
            int_ptr(block_ids),
            int_ptr(seq_offsets),
        )


class CpuAttention(CpuBase, AttentionOps):
    """The cache operations on the C++ kernels."""

    def view_cache(
        self, memory: Tensor, spec: CacheSpec, group_id: int, block_size: int, dtype: CacheDtype
    ) -> CpuCache:
        require(block_size % _kernels.PANEL == 0, "a block size that is not whole panels")
        native = _native_cache(spec, memory.data_ptr(), block_size, dtype)
        block_bytes = self.layer_cache_bytes(spec, 1, block_size, dtype)
        return CpuCache(spec, native, group_id, memory.view(-1, block_bytes).view(torch.int32))

    def cache_blocks(self, cache: CpuCache) -> Tensor:
        return cache.blocks

    def cache_bytes(self, spec: CacheSpec, dtype: CacheDtype) -> int:
        return _native_cache(spec, 0, 0, dtype).bytes

    def write_kv(self, k: Tensor, v: Tensor, cache: CpuCache, batch: ForwardBatch) -> None:
        shape = (batch.positions.numel(), cache.spec.num_kv_heads * cache.spec.head_dim)
        require(k.shape == v.shape == shape, "heads that do not fit the cache")
        self._dispatcher.write_kv(
            matrix_view(k), matrix_view(v), cache.native, cache.paged_batch(batch)
        )

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: CpuCache,
        batch: ForwardBatch,
        scale: float,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        heads, head_dim, window, is_chunked = cache.spec
        shape = (batch.positions.numel(), heads * head_dim)
        fits = k.shape == v.shape == shape and q.shape[0] == shape[0]
        require(fits and q.shape[1] % shape[1] == 0, "heads that do not fit the cache")
        require(
            sinks is None or sinks.numel() * head_dim == q.shape[1],
            "sinks that do not fit the heads",
        )
        out = self._buffers.new(*q.shape)
        self._dispatcher.attention(
            matrix_view(q),
            matrix_view(k),
            matrix_view(v),
            cache.native,
            cache.paged_batch(batch),
            int_ptr(batch.last_visible),
            window or 0,
            is_chunked,
            scale,
            softcap,
            0 if sinks is None else float_ptr(sinks),
            out.data_ptr(),
        )
        return out

    def indexer_topk(
        self,
        q: Tensor,
        k: Tensor,
        weights: Tensor,
        cache: CpuCache,
        batch: ForwardBatch,
        top_k: int,
    ) -> Tensor:
        rows = batch.positions.numel()
        head_dim = cache.spec.head_dim
        heads = weights.shape[1]
        fits = k.shape == (rows, head_dim) and q.shape == (len(weights), heads * head_dim)
        require(fits and len(q) == rows, "heads that do not fit the cache")
        out = self._buffers.new(rows, top_k).view(torch.int32)
        self._dispatcher.indexer_topk(
            matrix_view(q),
            matrix_view(k),
            matrix_view(weights),
            cache.native,
            cache.paged_batch(batch),
            int_ptr(out),
            top_k,
        )
        return out

    def mla_attention(
        self,
        q_absorbed: Tensor,
        queries: Tensor,
        kv_c: Tensor,
        k_pe: Tensor,
        topk_indices: Tensor | None,
        cache: CpuCache,
        batch: ForwardBatch,
        scale: float,
    ) -> Tensor:
        rows = batch.positions.numel()
        kv_lora_rank, rope_dim = cache.spec
        heads = q_absorbed.shape[1] // kv_lora_rank
        require(
            kv_c.shape == (rows, kv_lora_rank)
            and k_pe.shape == (rows, rope_dim)
            and q_absorbed.shape == (rows, heads * kv_lora_rank)
            and len(queries) == rows
            and queries.shape[1] >= heads * rope_dim,
            "heads that do not fit the cache",
        )
        out = self._buffers.new(*q_absorbed.shape)
        self._dispatcher.mla_attention(
            matrix_view(q_absorbed),
            matrix_view(queries),
            matrix_view(kv_c),
            matrix_view(k_pe),
            0 if topk_indices is None else int_ptr(topk_indices),
            0 if topk_indices is None else topk_indices.shape[1],
            cache.native,
            cache.paged_batch(batch),
            scale,
            matrix_view(out),
        )
        return out

    def gated_delta_rule(
        self,
        mixed_qkv: Tensor,
        gates: Tensor,
        weights: GatedDeltaWeights,
        cache: CpuCache,
        batch: ForwardBatch,
    ) -> Tensor:
        rows = batch.positions.numel()
        spec: RecurrentSpec = cache.spec
        fits = mixed_qkv.shape == (rows, spec.conv_dim) and gates.shape == (
            rows,
            2 * spec.num_v_heads,
        )
        require(fits, "heads that do not fit the state")
        out = self._buffers.new(rows, spec.num_v_heads * spec.head_v_dim)
        self._dispatcher.gated_delta_rule(
            matrix_view(mixed_qkv),
            matrix_view(gates),
            float_ptr(weights.conv_weight),
            float_ptr(weights.decay),
            float_ptr(weights.dt_bias),
            cache.native,
            state_batch(batch),
            matrix_view(out),
        )
        return out


def state_batch(batch: ForwardBatch) -> tuple[int, int, int, int]:
    """The fields of the kernels' StateBatch."""
    assert batch.state_slots
    read_slots, write_slots = batch.state_slots
    return (
        read_slots.numel(),
        int_ptr(batch.query_start_loc),
        int_ptr(read_slots),
        int_ptr(write_slots),
    )


def _native_cache(
    spec: CacheSpec, address: int, block_size: int, dtype: CacheDtype
) -> (
    _kernels.KvCache
    | _kernels.MlaCache
    | _kernels.RecurrentCache
    | _kernels.ConvCache
    | _kernels.LinearAttentionCache
):
    if isinstance(spec, RecurrentSpec):
        return _kernels.RecurrentCache(address, *spec)
    if isinstance(spec, ConvSpec):
        return _kernels.ConvCache(address, *spec)
    if isinstance(spec, LinearAttentionSpec):
        return _kernels.LinearAttentionCache(address, *spec)
    native_dtype = getattr(_kernels.Dtype, storage_dtype(spec, dtype))
    if isinstance(spec, MLASpec):
        return _kernels.MlaCache(address, native_dtype, block_size, *spec)
    require(spec.head_dim % 2 == 0, "an odd head size")
    if isinstance(spec, IndexSpec):
        return _kernels.KvCache(address, native_dtype, block_size, 1, spec.head_dim, False)
    return _kernels.KvCache(
        address, native_dtype, block_size, spec.num_kv_heads, spec.head_dim, True
    )
