"""Paged attention, MLA, the sparse-attention indexer and the gated delta rule on a GPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.intmath import ceil_div
from stoker.ops.gpu.base import (
    ELEMENTWISE_BLOCK,
    HOPPER,
    MAX_REGISTERS,
    GpuBase,
    next_power_of_2,
    row_stride,
)
from stoker.ops.gpu.kernels import attention, gated_delta, kv_cache, recurrent, topk
from stoker.ops.interface import ForwardBatch, GatedDeltaWeights, MLASpec, RecurrentSpec
from stoker.ops.reference.attention import PagedCache, ReferenceAttention

MAX_KV_SPLITS = 64
MAX_INDEXER_SCORES = 1 << 26  # Bounds the temporary that holds them.
MIN_DOT_SIZE = 16  # Of each dimension of a `tl.dot`.
STATE_BLOCK_V = 16  # So few columns that one warp holds them, and its sums need no shared memory.
LOG2_E = math.log2(math.e)


class AttentionConfig(NamedTuple):
    """The attention kernel's tile sizes and launch options."""

    BLOCK_M: int
    BLOCK_N: int
    num_warps: int
    num_stages: int


_WIDE_HEADS = AttentionConfig(16, 16, 8, 2)  # Heads of 512 in 99 KiB of shared memory.


class GpuAttention(GpuBase, ReferenceAttention):
    """Each operation writes the step's keys to the KV cache first, and reads only from there."""

    def write_kv(self, k: Tensor, v: Tensor, cache: PagedCache, batch: ForwardBatch) -> None:
        if cache.exponents is None:
            self._write_cache(cache, batch, k, v)
        else:
            self._write_cache_fp8(cache, batch, k, v)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: PagedCache,
        batch: ForwardBatch,
        scale: float,
        softcap: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        self.write_kv(k, v, cache, batch)
        num_kv_heads, head_dim, window, is_chunked = cache.spec
        num_seqs = len(batch.query_start_loc) - 1
        group = q.shape[1] // k.shape[1]
        block_d = next_power_of_2(head_dim, MIN_DOT_SIZE)
        splits_kv = len(q) == num_seqs and not self.batch_invariant
        if splits_kv:
            max_block_m = min(next_power_of_2(group, MIN_DOT_SIZE), 64)
        else:
            max_block_m = 64 if self.batch_invariant else 128
        config = self._attention_config(max_block_m, block_d, q.dtype, cache)
        num_tiles = len(q) * group // config.BLOCK_M + num_seqs

        def launch(out: Tensor, lse: Tensor | None, num_splits: int) -> None:
            self.launch(
                attention.paged_attention, (num_tiles * num_kv_heads, 1, num_splits),
                q, self._fp8_view(cache.data), cache.exponents, out, lse,
                batch.query_start_loc, batch.positions, batch.last_visible,
                *batch.block_tables[cache.group_id], num_seqs, row_stride(q),
                (softcap or scale) * LOG2_E, scale / softcap if softcap else None, sinks,
                NUM_KV_HEADS=num_kv_heads, GROUP=group, HEAD_DIM=head_dim, WINDOW=window or 0,
                IS_CHUNKED=is_chunked, PAGE_SIZE=cache.data.shape[1], BLOCK_D=block_d,
                maxnreg=MAX_REGISTERS, **config._asdict(),
            )  # fmt: skip

        num_splits = self._num_kv_splits(num_seqs * num_kv_heads) if splits_kv else 1
        return self._run_split_kv(launch, q, head_dim, num_splits)

    def indexer_topk(
        self,
        q: Tensor,
        k: Tensor,
        weights: Tensor,
        cache: PagedCache,
        batch: ForwardBatch,
        top_k: int,
    ) -> Tensor:
        self._write_cache(cache, batch, k)
        num_tokens, num_heads = weights.shape
        head_dim, max_seq_len = k.shape[1], batch.max_seq_len
        chunk_size = max(1, MAX_INDEXER_SCORES // max_seq_len)
        out = q.new_empty(num_tokens, top_k, dtype=torch.int32)
        scores = q.new_empty(min(num_tokens, chunk_size), max_seq_len, dtype=torch.float32)
        for start in range(0, num_tokens, chunk_size):
            num_rows = min(chunk_size, num_tokens - start)
            self.launch(
                attention.indexer_scores, (num_rows, 1, self._num_kv_splits(num_rows)),
                q, weights, self._fp8_view(cache.data), scores, *_paging_inputs(cache, batch),
                start, max_seq_len, row_stride(q), row_stride(weights),
                NUM_HEADS=num_heads, HEAD_DIM=head_dim, TOP_K=top_k, PAGE_SIZE=cache.data.shape[1],
                BLOCK_D=next_power_of_2(head_dim, MIN_DOT_SIZE),
                BLOCK_M=next_power_of_2(num_heads, MIN_DOT_SIZE), BLOCK_N=64, num_stages=2,
            )  # fmt: skip
            self.launch(
                topk.topk_indices, (num_rows,),
                scores, out, None, batch.positions, start, 0, max_seq_len, top_k,
                BLOCK=2 * ELEMENTWISE_BLOCK, num_warps=8, maxnreg=MAX_REGISTERS,
            )  # fmt: skip
        return out

    def mla_attention(
        self,
        q_absorbed: Tensor,
        queries: Tensor,
        kv_c: Tensor,
        k_pe: Tensor,
        topk_indices: Tensor | None,
        cache: PagedCache,
        batch: ForwardBatch,
        scale: float,
    ) -> Tensor:
        rank, rope_dim = cache.spec
        if cache.exponents is None:
            self._write_cache(cache, batch, kv_c)
            self._write_cache(cache, batch, k_pe, key_offset=rank)
        else:
            self._write_cache_fp8(cache, batch, kv_c, k_pe)
        num_tokens, num_heads = len(q_absorbed), q_absorbed.shape[1] // rank
        if q_absorbed.dtype == torch.float32:
            config = AttentionConfig(16, 16, num_warps=8, num_stages=1)
        elif num_heads <= 16 or cache.data.itemsize == 1:
            config = AttentionConfig(16, 32, num_warps=8, num_stages=2)
        else:
            config = AttentionConfig(32, 32, num_warps=8, num_stages=2)
        num_head_tiles = ceil_div(num_heads, config.BLOCK_M)

        def launch(out: Tensor, lse: Tensor | None, num_splits: int) -> None:
            self.launch(
                attention.mla_attention, (num_tokens, num_head_tiles, num_splits),
                q_absorbed, queries, topk_indices, self._fp8_view(cache.data), cache.exponents,
                out, lse, *_paging_inputs(cache, batch),
                row_stride(q_absorbed), row_stride(queries), scale * LOG2_E,
                NUM_HEADS=num_heads, QUERY_DIM=queries.shape[1] // num_heads,
                RANK=rank, ROPE_DIM=rope_dim, PAGE_SIZE=cache.data.shape[1],
                TOP_K=0 if topk_indices is None else topk_indices.shape[1],
                BLOCK_D=next_power_of_2(rank, MIN_DOT_SIZE),
                BLOCK_R=next_power_of_2(rope_dim, MIN_DOT_SIZE),
                maxnreg=MAX_REGISTERS, **config._asdict(),
            )  # fmt: skip

        num_splits = 1 if self.batch_invariant else self._num_kv_splits(num_tokens * num_head_tiles)
        return self._run_split_kv(launch, q_absorbed, rank, num_splits)

    def gated_delta_rule(
        self,
        mixed_qkv: Tensor,
        gates: Tensor,
        weights: GatedDeltaWeights,
        cache: PagedCache,
        batch: ForwardBatch,
    ) -> Tensor:
        assert batch.state_slots
        spec: RecurrentSpec = cache.spec
        read_slots, write_slots = batch.state_slots
        num_tokens, num_seqs = len(mixed_qkv), len(read_slots)
        qkv = mixed_qkv.new_empty(mixed_qkv.shape, dtype=torch.float32)
        saved_conv_state = qkv.new_empty(num_seqs, spec.conv_kernel_size, spec.conv_dim)
        self._launch_elementwise(
            recurrent.causal_conv1d, num_tokens, spec.conv_dim,
            mixed_qkv, weights.conv_weight, cache.data, qkv, saved_conv_state,
            batch.seq_index, batch.query_start_loc, read_slots, num_tokens, row_stride(mixed_qkv),
            KERNEL_SIZE=spec.conv_kernel_size, SLOT_SIZE=cache.data.shape[2], APPLY_SILU=True,
        )  # fmt: skip
        out = mixed_qkv.new_empty(num_tokens, spec.num_v_heads * spec.head_v_dim)
        num_v_tiles = ceil_div(spec.head_v_dim, STATE_BLOCK_V)
        channels_per_program = ceil_div(spec.conv_dim, spec.num_v_heads * num_v_tiles)
        self.launch(
            gated_delta.gated_delta_rule, (num_seqs, spec.num_v_heads, num_v_tiles),
            qkv, mixed_qkv, saved_conv_state, gates, weights.decay, weights.dt_bias,
            cache.data, out, batch.query_start_loc, read_slots, write_slots,
            row_stride(mixed_qkv), row_stride(gates), spec.head_k_dim**-0.5,
            NUM_K_HEADS=spec.num_k_heads, NUM_V_HEADS=spec.num_v_heads,
            K_DIM=spec.head_k_dim, V_DIM=spec.head_v_dim,
            KERNEL_SIZE=spec.conv_kernel_size, SLOT_SIZE=cache.data.shape[2],
            BLOCK_K=next_power_of_2(spec.head_k_dim), BLOCK_V=STATE_BLOCK_V,
            BLOCK_C=next_power_of_2(channels_per_program), num_warps=1,
        )  # fmt: skip
        return out

    def _attention_config(
        self, max_block_m: int, block_d: int, dtype: torch.dtype, cache: PagedCache
    ) -> AttentionConfig:
        """The largest tile, of at most `max_block_m` rows, that spills no register."""
        if block_d > 256 and self.device.compute_capability != HOPPER:
            return _WIDE_HEADS._replace(num_stages=1) if dtype == torch.float32 else _WIDE_HEADS
        is_fp8 = cache.data.itemsize == 1
        block_m, block_n, num_stages = max_block_m, 32, 3
        max_acc_for_4_warps = 64 * 128
        if dtype == torch.float32:
            block_m = min(block_m, 32)
            num_stages = 1
        elif self.device.compute_capability >= HOPPER:
            if block_d > 128:
                block_m = min(block_m, 64)
            elif block_m == MIN_DOT_SIZE and self.device.compute_capability == HOPPER:
                # Decode. These two were the fastest on an H100.
                block_n = 128 if is_fp8 else 32
            elif not (is_fp8 and block_m == 32):
                block_n = 64
        elif is_fp8 or cache.spec.sliding_window or block_d > 128:
            block_m = min(block_m, max(16, max_acc_for_4_warps // block_d))
            if is_fp8:
                max_acc_for_4_warps //= 2
        num_warps = 8 if block_m * block_d > max_acc_for_4_warps else 4
        return AttentionConfig(block_m, block_n, num_warps, num_stages)

    def _write_cache(
        self,
        cache: PagedCache,
        batch: ForwardBatch,
        keys: Tensor,
        values: Tensor | None = None,
        key_offset: int = 0,
    ) -> None:
        self._launch_elementwise(
            kv_cache.write_kv_cache, *keys.shape,
            keys, values, cache.data, *_paging_inputs(cache, batch),
            len(keys), row_stride(keys), 0 if values is None else row_stride(values),
            PAGE_SIZE=cache.data.shape[1], ROW_SIZE=cache.data.shape[2], KEY_OFFSET=key_offset,
        )  # fmt: skip

    def _write_cache_fp8(
        self, cache: PagedCache, batch: ForwardBatch, keys: Tensor, values: Tensor
    ) -> None:
        assert cache.exponents is not None
        data = cache.data.view(torch.uint8)
        num_scales = cache.exponents.shape[1]
        num_heads = num_scales // 2
        k_dim, v_dim = keys.shape[1] // num_heads, values.shape[1] // num_heads
        block_m = max(1, ELEMENTWISE_BLOCK // next_power_of_2(max(k_dim, v_dim)))
        self.launch(
            kv_cache.write_kv_cache_fp8, (ceil_div(len(keys), block_m), num_heads),
            keys, values, data, cache.exponents, *_paging_inputs(cache, batch),
            len(keys), row_stride(keys), row_stride(values),
            PAGE_SIZE=data.shape[1], ROW_SIZE=data.shape[2], NUM_SCALES=num_scales,
            K_DIM=k_dim, V_DIM=v_dim, IS_MLA=isinstance(cache.spec, MLASpec),
            BLOCK_M=block_m, BLOCK_K=next_power_of_2(k_dim), BLOCK_V=next_power_of_2(v_dim),
        )  # fmt: skip

    def _num_kv_splits(self, num_programs: int) -> int:
        """How many ways to split the keys, so that a small batch still fills the GPU."""
        return min(ceil_div(2 * self.device.num_compute_units, num_programs), MAX_KV_SPLITS)

    def _run_split_kv(
        self,
        launch: Callable[[Tensor, Tensor | None, int], None],
        q: Tensor,
        head_dim: int,
        num_splits: int,
    ) -> Tensor:
        """Launches an attention kernel whose output is shaped like `q`, and merges any splits."""
        out = q.new_empty(q.shape)
        if num_splits == 1:
            launch(out, None, 1)
            return out
        num_rows = out.numel() // head_dim
        partial_lse = out.new_empty(num_rows, num_splits, dtype=torch.float32)
        partial_out = partial_lse.new_empty(num_rows, num_splits, head_dim)
        launch(partial_out, partial_lse, num_splits)
        block_d = min(next_power_of_2(head_dim), 64)
        self.launch(
            attention.merge_splits, (num_rows, ceil_div(head_dim, block_d)),
            partial_out, partial_lse, out, num_splits,
            HEAD_DIM=head_dim, BLOCK_S=MAX_KV_SPLITS, BLOCK_D=block_d,
        )  # fmt: skip
        return out


def _paging_inputs(cache: PagedCache, batch: ForwardBatch) -> tuple[Tensor, ...]:
    """The four kernel arguments that lead from a token to its sequence's block table."""
    return batch.seq_index, batch.positions, *batch.block_tables[cache.group_id]
