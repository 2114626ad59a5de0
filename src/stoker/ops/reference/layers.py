"""Norms, rotations, caches and attention."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stoker import system
from stoker.config import CACHE_BYTES, CacheDtype
from stoker.ops.interface.layers import Batch, LayerOps, PagedKV
from stoker.ops.reference.base import TORCH, ReferenceBase


class _Cache(NamedTuple):
    keys: Tensor  # [blocks, block size, heads, head_dim]
    values: Tensor
    window: int | None


class ReferenceLayers(ReferenceBase, LayerOps):
    def cache(self, kind: PagedKV, blocks: int, block_size: int, dtype: CacheDtype) -> _Cache:
        shape = (2, blocks, block_size, kind.heads, kind.head_dim)
        memory = system.reserve(math.prod(shape) * CACHE_BYTES[dtype])
        both = torch.frombuffer(memory, dtype=TORCH[dtype], count=math.prod(shape))
        return _Cache(both.view(shape)[0], both.view(shape)[1], kind.window)

    def cache_bytes(self, kind: PagedKV, dtype: CacheDtype) -> int:
        return 2 * kind.heads * kind.head_dim * CACHE_BYTES[dtype]

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        runs = x.reshape(len(x), -1, len(gain))
        normal: Tensor = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps)
        return (normal * gain).flatten(1)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return a + b

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        turns = positions[:, None].float() * frequencies
        return torch.cat([turns.cos(), turns.sin()], dim=1) * scale

    def rotate(self, x: Tensor, head_dim: int, angles: Tensor, interleaved: bool) -> Tensor:
        heads, width = x.reshape(len(x), -1, head_dim).clone(), angles.shape[1]
        cos, sin = angles[:, None].chunk(2, dim=-1)
        turned = heads[..., :width]
        a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return heads.flatten(1)

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: _Cache, batch: Batch, scale: float
    ) -> Tensor:
        _, block_size, heads, head_dim = cache.keys.shape
        for stored, new in ((cache.keys, k), (cache.values, v)):
            new = new.clamp(-448, 448) if stored.dtype == TORCH["fp8"] else new
            stored.flatten(0, 1)[batch.slots] = new.reshape(-1, heads, head_dim).to(stored.dtype)
        outs, starts = [], batch.starts.tolist()
        for s, first_block in enumerate(batch.block_starts.tolist()):
            rows = slice(starts[s], starts[s + 1])
            positions = batch.positions[rows]
            length = int(positions[-1]) + 1
            blocks = batch.blocks[first_block : first_block + math.ceil(length / block_size)]
            keys = cache.keys[blocks].flatten(0, 1)[:length].float()
            values = cache.values[blocks].flatten(0, 1)[:length].float()
            queries = q[rows].reshape(len(positions), heads, -1, head_dim)
            scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * scale
            age = positions[:, None] - torch.arange(length)
            hidden = (age < 0) | (age >= (cache.window or length))
            weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
            outs.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
        return torch.cat(outs)
