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
from stoker.ops.interface.caches import CacheKind, DeltaState, LatentRows, PagedKV, stored_as
from stoker.ops.interface.forward_batch import Batch
from stoker.ops.interface.mixing import DeltaWeights, MixingOps
from stoker.ops.reference import fp8
from stoker.ops.reference.base import SLAB_FLOATS, TORCH, ReferenceBase


class Pages(NamedTuple):
    """One layer's cache as plain tensors, which torch and Triton can both read."""

    kind: Any
    data: Tensor  # [blocks, block size, width], or [slots + 1, 1, width]
    pool: int
    units: Tensor  # The same memory, as `cache_blocks` returns it.
    # FP8's scales: [blocks, scales per token, block size]. In memory they follow each block's data.
    exponents: Tensor | None

    def places(self, batch: Batch, sequences: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The block id, and the offset within the block, of each of these tokens."""
        block_ids, seq_offsets = batch.tables[self.pool]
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
        if isinstance(self.kind, LatentRows):
            return [part[..., None, :] for part in rows.split(list(self.kind), dim=-1)]
        assert isinstance(self.kind, PagedKV)
        return [part.unflatten(-1, (self.kind.heads, -1)) for part in rows.chunk(2, dim=-1)]


class _QueryChunk(NamedTuple):
    """Consecutive rows of one sequence, and the range of key positions that they may read."""

    first_row: int
    sequence: int
    first_key: int
    last_key: int

    @property
    def num_keys(self) -> int:
        return self.last_key + 1 - self.first_key


class ReferenceMixing(ReferenceBase, MixingOps):
    """The cache operations in plain torch."""

    def cache(
        self, kind: CacheKind, pool: int, units: int, block_size: int, dtype: CacheDtype
    ) -> Pages:
        rows = block_size
        if isinstance(kind, DeltaState):
            units += 1  # States that are written to slot -1 land in an extra slot.
            rows = 1
        memory = self.card.allocate(units * rows * self.cache_bytes(kind, dtype)).view(units, -1)
        scales = _scales_per_token(kind, dtype)
        data_bytes = memory.shape[1] - rows * scales
        data = memory[:, :data_bytes].view(TORCH[stored_as(kind, dtype)]).view(units, rows, -1)
        exponents = memory[:, data_bytes:].view(units, scales, rows) if scales else None
        return Pages(kind, data, pool, memory.view(torch.int32), exponents)

    def cache_units(self, cache: Pages) -> Tensor:
        return cache.units

    def cache_bytes(self, kind: CacheKind, dtype: CacheDtype) -> int:
        return _row_width(kind) * CACHE_BYTES[stored_as(kind, dtype)] + _scales_per_token(
            kind, dtype
        )

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: Pages, batch: Batch, scale: float
    ) -> Tensor:
        heads, head_dim, window = cache.kind
        query_heads = q.shape[1] // head_dim
        new = torch.cat([k, v], dim=1)
        out = q.new_empty(q.shape)
        for rows, key_positions, cached in self._write_and_read(
            cache, new, batch, query_heads, window
        ):
            keys, values = cached.unflatten(2, (2, heads, head_dim)).unbind(2)
            queries = q[rows].unflatten(2, (heads, -1, head_dim))
            scores = torch.einsum("sqhgd,skhd->shgqk", queries, keys) * scale
            masked = key_positions > batch.horizons[rows][..., None]
            if window:
                masked |= batch.positions[rows][..., None] - key_positions >= window
            weights = scores.masked_fill(masked[:, None, None], -math.inf).softmax(-1)
            out[rows] = torch.einsum("shgqk,skhd->sqhgd", weights, values).flatten(2)
        return out

    def choose_keys(
        self, q: Tensor, k: Tensor, weights: Tensor, cache: Pages, batch: Batch, count: int
    ) -> Tensor:
        heads = weights.shape[1]
        out = q.new_zeros(len(q), count, dtype=torch.int32)
        for rows, key_positions, keys in self._write_and_read(cache, k, batch, heads):
            qk = torch.einsum("sqhd,skd->sqhk", q[rows].unflatten(2, (heads, -1)), keys)
            scores = torch.einsum("sqh,sqhk->sqk", weights[rows], qk.relu())
            scores = scores.masked_fill(key_positions > batch.positions[rows][..., None], -math.inf)
            best = scores.argsort(dim=2, descending=True, stable=True)[..., :count].sort().values
            out[rows] = functional.pad(best.int(), (0, count - best.shape[2]))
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
        kv_lora_rank, rope_dim = cache.kind
        out = absorbed.new_empty(absorbed.shape)
        absorbed = absorbed.unflatten(1, (-1, kv_lora_rank))
        q = torch.cat(
            [absorbed, queries.unflatten(1, (absorbed.shape[1], -1))[..., -rope_dim:]], dim=2
        )
        new = torch.cat([latents, keys], dim=1)
        for rows, key_positions, cached in self._write_and_read(cache, new, batch, q.shape[1]):
            positions = batch.positions[rows][..., None]
            masked = key_positions > positions
            if chosen is not None:
                selected = chosen[rows].long().clamp(0, key_positions.shape[2] - 1)
                unselected = torch.ones_like(masked).scatter(2, selected, False)
                masked |= unselected & (positions >= chosen.shape[1])
            scores = torch.einsum("sqhd,skd->sqhk", q[rows], cached) * scale
            weights = scores.masked_fill(masked[:, :, None], -math.inf).softmax(-1)
            out[rows] = torch.einsum("sqhk,skd->sqhd", weights, cached[..., :kv_lora_rank]).flatten(
                2
            )
        return out

    def delta_rule(
        self, inputs: Tensor, rates: Tensor, weights: DeltaWeights, cache: Pages, batch: Batch
    ) -> Tensor:
        assert batch.states
        spec: DeltaState = cache.kind
        slots = cache.data[:, 0]
        conv_size = (spec.taps - 1) * spec.channels
        k_size = spec.key_heads * spec.key_dim
        state_shape = spec.value_heads, spec.key_dim, spec.value_dim
        beta, dt = rates[:, :, None].chunk(2, dim=1)
        beta = beta.sigmoid()
        dt = functional.softplus(dt + weights.step_bias[:, None])
        decays = (-weights.speeds[:, None] * dt).exp()
        out = inputs.new_empty(len(inputs), spec.value_heads * spec.value_dim)

        def l2_normalize_heads(x: Tensor) -> Tensor:
            x = x.unflatten(1, (spec.key_heads, -1))
            x = x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt()
            return x.repeat_interleave(spec.value_heads // spec.key_heads, dim=1)

        for rows, sequences, _, _ in self._sub_batches(
            batch, None, lambda *_: slots.shape[1], None
        ):
            read_slots = batch.states.sources[sequences]
            initial = slots[read_slots[:, 0] % len(slots)].masked_fill(read_slots < 0, 0)
            conv_state = initial[:, :conv_size].unflatten(1, (spec.taps - 1, spec.channels))
            state = initial[:, conv_size:].unflatten(1, state_shape)
            for row in rows.unbind(1):
                self._tick()
                window = torch.cat([conv_state, inputs[row][:, None]], dim=1)
                convolved = functional.silu((window * weights.filter).sum(1))
                conv_state = window[:, 1:]
                q = l2_normalize_heads(convolved[:, :k_size])
                k = l2_normalize_heads(convolved[:, k_size : 2 * k_size])
                v = convolved[:, 2 * k_size :].unflatten(1, (spec.value_heads, -1))
                state = state * decays[row][..., None]
                delta = (v - torch.einsum("shkv,shk->shv", state, k)) * beta[row]
                state = state + k[..., None] * delta[:, :, None]
                out[row] = torch.einsum("shkv,shk->shv", state, q).flatten(1) * spec.key_dim**-0.5
                updated = torch.cat([conv_state.flatten(1), state.flatten(1)], dim=1)
                slots[batch.states.targets[row] % len(slots)] = updated
        return out

    def _write_and_read(
        self, cache: Pages, new: Tensor, batch: Batch, heads: int, window: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Write the batch's `new` rows to the cache, and then read it back in sub-batches.

        Yields the batch's rows as [s, q], the key positions as [s, 1, k], and the cache rows at
        those positions.
        """
        cache.write(*cache.places(batch, batch.owners, batch.positions), new)
        width = cache.data.shape[2]
        max_rows = max(1, SLAB_FLOATS // (heads * max(span.stop for span in batch.spans)))

        def temp_floats(rows: int, keys: int) -> int:
            return keys * (width + rows * heads)

        for rows, sequences, key_positions, last in self._sub_batches(
            batch, max_rows, temp_floats, window
        ):
            self._tick()
            # A shorter sequence is padded with its last row, since unwritten memory may be NaN.
            cached = cache.read(*cache.places(batch, sequences, key_positions.minimum(last)))
            yield rows, key_positions[:, None], cached

    def _sub_batches(
        self,
        batch: Batch,
        max_rows: int | None,
        temp_floats: Callable[[int, int], int],
        window: int | None,
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Cut the batch into sub-batches of equally long query chunks, of at most `max_rows`.

        `temp_floats(rows, keys)` is the temporary memory of one chunk, and bounds a sub-batch.
        Yields the chunks' rows, their sequences, their key positions, and their last positions.
        """
        by_length: dict[int, list[_QueryChunk]] = defaultdict(list)
        first_rows = accumulate(map(len, batch.spans), initial=0)
        for sequence, (positions, row) in enumerate(zip(batch.spans, first_rows, strict=False)):
            for at in range(0, len(positions), max_rows or len(positions)):
                first_key = max(0, positions[at] + 1 - window) if window else 0
                chunk = _QueryChunk(row + at, sequence, first_key, positions[-1])
                by_length[len(positions[at:][:max_rows])].append(chunk)
        for num_rows, chunks in by_length.items():
            chunks.sort(key=lambda chunk: chunk.num_keys, reverse=True)
            while chunks:
                num_keys = chunks[0].num_keys
                size = max(1, SLAB_FLOATS // temp_floats(num_rows, num_keys))
                table = self.card.upload(torch.tensor(chunks[:size]))
                chunks = chunks[size:]
                rows, sequences, first_keys, last_keys = table.chunk(4, dim=1)
                steps = torch.arange(max(num_rows, num_keys), device=table.device)
                yield rows + steps[:num_rows], sequences, first_keys + steps[:num_keys], last_keys


def _scales_per_token(spec: CacheKind, dtype: CacheDtype) -> int:
    if stored_as(spec, dtype) != "fp8":
        return 0
    return 2 * spec.heads if isinstance(spec, PagedKV) else 2


def _row_width(spec: CacheKind) -> int:
    """The number of values for one token, or in one slot of a recurrent state."""
    if isinstance(spec, DeltaState):
        return (spec.taps - 1) * spec.channels + spec.value_heads * spec.key_dim * spec.value_dim
    if isinstance(spec, PagedKV):
        return 2 * spec.heads * spec.head_dim
    if isinstance(spec, LatentRows):
        return spec.rank + spec.rope
    return spec.head_dim
