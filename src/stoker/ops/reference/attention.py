"""Caches, attention, MLA and the gated delta rule in plain torch.

Sequences with the same number of rows in a step are computed together. In einsum strings, s is a
sequence, q a query, k a key, h a head, g a query head of that KV head, and d a channel.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from stoker.config import CACHE_BYTES, CacheDtype
from stoker.intmath import window_start
from stoker.ops.interface.attention import AttentionOps, GatedDeltaWeights
from stoker.ops.interface.forward_batch import ForwardBatch
from stoker.ops.interface.kv_cache import (
    CacheSpec,
    ConvSpec,
    KVSpec,
    LinearAttentionSpec,
    MLASpec,
    RecurrentSpec,
    StateSpec,
    storage_dtype,
)
from stoker.ops.reference import fp8
from stoker.ops.reference.base import MAX_TEMP_FLOATS, TORCH_DTYPES, ReferenceBase


class PagedCache(NamedTuple):
    """One layer's cache as plain tensors, which torch and Triton can both read."""

    spec: Any
    data: Tensor  # [blocks, block size, width], or [slots + 1, 1, width]
    group_id: int
    blocks: Tensor  # The same memory, as `cache_blocks` returns it.
    # FP8's scales: [blocks, scales per token, block size]. In memory they follow each block's data.
    exponents: Tensor | None

    def locate(
        self, batch: ForwardBatch, sequences: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The block id, and the offset within the block, of each of these tokens."""
        block_ids, seq_offsets = batch.block_tables[self.group_id]
        block_size = self.data.shape[1]
        return block_ids[seq_offsets[sequences] + positions // block_size], positions % block_size

    def write(self, blocks: Tensor, offsets: Tensor, rows: Tensor) -> None:
        if self.exponents is None:
            self.data[blocks, offsets] = rows.to(self.data.dtype)
            return
        values, exponents = zip(*map(fp8.quantize, self._split_by_scale(rows)), strict=True)
        self.data[blocks, offsets] = torch.cat([part.flatten(-2) for part in values], dim=-1)
        self.exponents[blocks, :, offsets] = torch.cat(exponents, dim=-1)

    def read(self, blocks: Tensor, offsets: Tensor) -> Tensor:
        rows = self.data[blocks, offsets]
        if self.exponents is None:
            return rows.float()
        exponents = self.exponents[blocks, :, offsets].chunk(2, dim=-1)
        parts = map(fp8.dequantize, self._split_by_scale(rows), exponents)
        return torch.cat([part.flatten(-2) for part in parts], dim=-1)

    def _split_by_scale(self, rows: Tensor) -> list[Tensor]:
        """Split rows into keys and values, or MLA's two parts, each as [..., heads, width]."""
        if isinstance(self.spec, MLASpec):
            return [part[..., None, :] for part in rows.split(list(self.spec), dim=-1)]
        assert isinstance(self.spec, KVSpec)
        return [part.unflatten(-1, (self.spec.num_kv_heads, -1)) for part in rows.chunk(2, dim=-1)]


class _QueryChunk(NamedTuple):
    """Consecutive rows of one sequence, and the range of key positions that they may read."""

    first_row: int
    sequence: int
    first_key: int
    last_key: int

    @property
    def num_keys(self) -> int:
        return self.last_key + 1 - self.first_key


class ReferenceAttention(ReferenceBase, AttentionOps):
    """The cache operations in plain torch."""

    def layer_cache_bytes(
        self, spec: CacheSpec, num_blocks: int, block_size: int, dtype: CacheDtype
    ) -> int:
        if isinstance(spec, StateSpec):
            num_blocks += 1  # States that are written to slot -1 land in an extra slot.
        return super().layer_cache_bytes(spec, num_blocks, block_size, dtype)

    def view_cache(
        self, memory: Tensor, spec: CacheSpec, group_id: int, block_size: int, dtype: CacheDtype
    ) -> PagedCache:
        rows = 1 if isinstance(spec, StateSpec) else block_size
        memory = memory.view(-1, rows * self.cache_bytes(spec, dtype))
        num_blocks = len(memory)
        scales = _scales_per_token(spec, dtype)
        data_bytes = memory.shape[1] - rows * scales
        data = (
            memory[:, :data_bytes]
            .view(TORCH_DTYPES[storage_dtype(spec, dtype)])
            .view(num_blocks, rows, -1)
        )
        exponents = memory[:, data_bytes:].view(num_blocks, scales, rows) if scales else None
        return PagedCache(spec, data, group_id, memory.view(torch.int32), exponents)

    def cache_blocks(self, cache: PagedCache) -> Tensor:
        return cache.blocks

    def cache_bytes(self, spec: CacheSpec, dtype: CacheDtype) -> int:
        return _row_width(spec) * CACHE_BYTES[storage_dtype(spec, dtype)] + _scales_per_token(
            spec, dtype
        )

    def write_kv(self, k: Tensor, v: Tensor, cache: PagedCache, batch: ForwardBatch) -> None:
        cache.write(
            *cache.locate(batch, batch.seq_index, batch.positions), torch.cat([k, v], dim=1)
        )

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
        heads, head_dim, window, is_chunked = cache.spec
        query_heads = q.shape[1] // head_dim
        new = torch.cat([k, v], dim=1)
        out = q.new_empty(q.shape)
        for rows, key_positions, cached in self._write_and_read(
            cache, new, batch, query_heads, window, is_chunked
        ):
            keys, values = cached.unflatten(2, (2, heads, head_dim)).unbind(2)
            queries = q[rows].unflatten(2, (heads, -1, head_dim))
            scores = torch.einsum("sqhgd,skhd->shgqk", queries, keys) * scale
            if softcap:
                scores = softcap * (scores / softcap).tanh()
            masked = key_positions > batch.last_visible[rows][..., None]
            if window:
                positions = batch.positions[rows][..., None]
                reach = positions % window if is_chunked else window - 1
                masked |= positions - key_positions > reach
            scores = scores.masked_fill(masked[:, None, None], -math.inf)
            if sinks is None:
                weights = scores.softmax(-1)
            else:
                sink_scores = sinks.view(heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
                weights = torch.cat([scores, sink_scores], dim=-1).softmax(-1)[..., :-1]
            out[rows] = torch.einsum("shgqk,skhd->sqhgd", weights, values).flatten(2)
        return out

    def indexer_topk(
        self,
        q: Tensor,
        k: Tensor,
        weights: Tensor,
        cache: PagedCache,
        batch: ForwardBatch,
        top_k: int,
    ) -> Tensor:
        heads = weights.shape[1]
        out = q.new_zeros(len(q), top_k, dtype=torch.int32)
        for rows, key_positions, keys in self._write_and_read(cache, k, batch, heads):
            qk = torch.einsum("sqhd,skd->sqhk", q[rows].unflatten(2, (heads, -1)), keys)
            scores = torch.einsum("sqh,sqhk->sqk", weights[rows], qk.relu())
            scores = scores.masked_fill(key_positions > batch.positions[rows][..., None], -math.inf)
            best = scores.argsort(dim=2, descending=True, stable=True)[..., :top_k].sort().values
            out[rows] = functional.pad(best.int(), (0, top_k - best.shape[2]))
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
        kv_lora_rank, rope_dim = cache.spec
        out = q_absorbed.new_empty(q_absorbed.shape)
        q_absorbed = q_absorbed.unflatten(1, (-1, kv_lora_rank))
        q = torch.cat(
            [q_absorbed, queries.unflatten(1, (q_absorbed.shape[1], -1))[..., -rope_dim:]], dim=2
        )
        new = torch.cat([kv_c, k_pe], dim=1)
        for rows, key_positions, cached in self._write_and_read(cache, new, batch, q.shape[1]):
            positions = batch.positions[rows][..., None]
            masked = key_positions > positions
            if topk_indices is not None:
                selected = topk_indices[rows].long().clamp(0, key_positions.shape[2] - 1)
                unselected = torch.ones_like(masked).scatter(2, selected, False)
                masked |= unselected & (positions >= topk_indices.shape[1])
            scores = torch.einsum("sqhd,skd->sqhk", q[rows], cached) * scale
            weights = scores.masked_fill(masked[:, :, None], -math.inf).softmax(-1)
            out[rows] = torch.einsum("sqhk,skd->sqhd", weights, cached[..., :kv_lora_rank]).flatten(
                2
            )
        return out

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
        slots = cache.data[:, 0]
        conv_size = (spec.conv_kernel_size - 1) * spec.conv_dim
        k_size = spec.num_k_heads * spec.head_k_dim
        state_shape = spec.num_v_heads, spec.head_k_dim, spec.head_v_dim
        beta, dt = gates[:, :, None].chunk(2, dim=1)
        beta = beta.sigmoid()
        dt = functional.softplus(dt + weights.dt_bias[:, None])
        decays = (-weights.decay[:, None] * dt).exp()
        out = mixed_qkv.new_empty(len(mixed_qkv), spec.num_v_heads * spec.head_v_dim)

        def l2_normalize_heads(x: Tensor) -> Tensor:
            x = x.unflatten(1, (spec.num_k_heads, -1))
            x = x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt()
            return x.repeat_interleave(spec.num_v_heads // spec.num_k_heads, dim=1)

        for rows, sequences, _, _ in self._sub_batches(
            batch, None, lambda *_: slots.shape[1], None
        ):
            read_slots = batch.state_slots.read_slots[sequences]
            initial = slots[read_slots[:, 0] % len(slots)].masked_fill(read_slots < 0, 0)
            conv_state = initial[:, :conv_size].unflatten(
                1, (spec.conv_kernel_size - 1, spec.conv_dim)
            )
            state = initial[:, conv_size:].unflatten(1, state_shape)
            for row in rows.unbind(1):
                self._tick()
                window = torch.cat([conv_state, mixed_qkv[row][:, None]], dim=1)
                convolved = functional.silu((window * weights.conv_weight).sum(1))
                conv_state = window[:, 1:]
                q = l2_normalize_heads(convolved[:, :k_size])
                k = l2_normalize_heads(convolved[:, k_size : 2 * k_size])
                v = convolved[:, 2 * k_size :].unflatten(1, (spec.num_v_heads, -1))
                state = state * decays[row][..., None]
                delta = (v - torch.einsum("shkv,shk->shv", state, k)) * beta[row]
                state = state + k[..., None] * delta[:, :, None]
                out[row] = (
                    torch.einsum("shkv,shk->shv", state, q).flatten(1) * spec.head_k_dim**-0.5
                )
                updated = torch.cat([conv_state.flatten(1), state.flatten(1)], dim=1)
                slots[batch.state_slots.write_slots[row] % len(slots)] = updated
        return out

    def _write_and_read(
        self,
        cache: PagedCache,
        new: Tensor,
        batch: ForwardBatch,
        heads: int,
        window: int | None = None,
        is_chunked: bool = False,
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Write the batch's `new` rows to the cache, and then read it back in sub-batches.

        Yields the batch's rows as [s, q], the key positions as [s, 1, k], and the cache rows at
        those positions.
        """
        cache.write(*cache.locate(batch, batch.seq_index, batch.positions), new)
        width = cache.data.shape[2]
        max_rows = max(
            1, MAX_TEMP_FLOATS // (heads * max(each.stop for each in batch.position_ranges))
        )

        def temp_floats(rows: int, keys: int) -> int:
            return keys * (width + rows * heads)

        for rows, sequences, key_positions, last in self._sub_batches(
            batch, max_rows, temp_floats, window, is_chunked
        ):
            self._tick()
            # A shorter sequence is padded with its last row, since unwritten memory may be NaN.
            cached = cache.read(*cache.locate(batch, sequences, key_positions.minimum(last)))
            yield rows, key_positions[:, None], cached

    def _sub_batches(
        self,
        batch: ForwardBatch,
        max_rows: int | None,
        temp_floats: Callable[[int, int], int],
        window: int | None,
        is_chunked: bool = False,
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Cut the batch into sub-batches of equally long query chunks, of at most `max_rows`.

        `temp_floats(rows, keys)` is the temporary memory of one chunk, and bounds a sub-batch.
        Yields the chunks' rows, their sequences, their key positions, and their last positions.
        """
        by_length: dict[int, list[_QueryChunk]] = defaultdict(list)
        first_rows = accumulate(map(len, batch.position_ranges), initial=0)
        for sequence, (positions, row) in enumerate(
            zip(batch.position_ranges, first_rows, strict=False)
        ):
            for at in range(0, len(positions), max_rows or len(positions)):
                first_key = window_start(positions[at], window, is_chunked)
                chunk = _QueryChunk(row + at, sequence, first_key, positions[-1])
                by_length[len(positions[at:][:max_rows])].append(chunk)
        for num_rows, chunks in by_length.items():
            chunks.sort(key=lambda chunk: chunk.num_keys, reverse=True)
            while chunks:
                num_keys = chunks[0].num_keys
                size = max(1, MAX_TEMP_FLOATS // temp_floats(num_rows, num_keys))
                table = self.device.upload(torch.tensor(chunks[:size]))
                chunks = chunks[size:]
                rows, sequences, first_keys, last_keys = table.chunk(4, dim=1)
                steps = torch.arange(max(num_rows, num_keys), device=table.device)
                yield rows + steps[:num_rows], sequences, first_keys + steps[:num_keys], last_keys


def _scales_per_token(spec: CacheSpec, dtype: CacheDtype) -> int:
    if storage_dtype(spec, dtype) != "fp8":
        return 0
    return 2 * spec.num_kv_heads if isinstance(spec, KVSpec) else 2


def _row_width(spec: CacheSpec) -> int:
    """The number of values for one token, or in one slot of a recurrent state."""
    if isinstance(spec, RecurrentSpec):
        return (
            spec.conv_kernel_size - 1
        ) * spec.conv_dim + spec.num_v_heads * spec.head_k_dim * spec.head_v_dim
    if isinstance(spec, ConvSpec):
        return (spec.kernel_size - 1) * spec.channels
    if isinstance(spec, LinearAttentionSpec):
        return spec.num_v_heads * spec.head_k_dim * spec.head_v_dim
    if isinstance(spec, KVSpec):
        return 2 * spec.num_kv_heads * spec.head_dim
    if isinstance(spec, MLASpec):
        return spec.kv_lora_rank + spec.rope_dim
    return spec.head_dim
