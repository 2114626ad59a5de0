"""Norms, rotations, caches and attention."""

from typing import NamedTuple

from torch import Tensor

from stoker.config import CACHE_BYTES, CacheDtype
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, floats, ints, require, round_up, view
from stoker.ops.interface.layers import Batch, LayerOps, PagedKV


class _Cache(NamedTuple):
    pages: _kernels.Cache
    window: int


class CpuLayers(CpuBase, LayerOps):
    def cache(self, kind: PagedKV, blocks: int, block_size: int, dtype: CacheDtype) -> _Cache:
        require(block_size % _kernels.PANEL == 0 and kind.head_dim % 2 == 0, "an uneven block")
        address = self._reserve(blocks * block_size * self.cache_bytes(kind, dtype))
        native = getattr(_kernels.Dtype, dtype)
        pages = _kernels.Cache(address, native, block_size, kind.heads, kind.head_dim)
        return _Cache(pages, kind.window or 0)

    def cache_bytes(self, kind: PagedKV, dtype: CacheDtype) -> int:
        values = kind.head_dim + round_up(kind.head_dim, _kernels.PANEL)
        return kind.heads * values * CACHE_BYTES[dtype]

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        require(x.shape[1] % gain.numel() == 0, "rows that do not fit the gain")
        out = self._buffers.new(*x.shape)
        self._device.rms_norm(view(x), floats(gain), gain.numel(), eps, view(out))
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        out = self._buffers.new(gate_up.shape[0], gate_up.shape[1] // 2)
        self._device.silu_mul(view(gate_up), view(out))
        return out

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        require(a.shape == b.shape, "terms of different shapes")
        out = self._buffers.new(*a.shape)
        self._device.add(view(a), view(b), view(out))
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._buffers.new(rows.numel(), x.shape[1])
        self._device.take(view(x), ints(rows), view(out))
        return out

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._buffers.new(positions.numel(), 2 * frequencies.numel())
        self._device.angles(ints(positions), floats(frequencies), scale, view(out))
        return out

    def rotate(self, x: Tensor, head_dim: int, angles: Tensor, interleaved: bool) -> Tensor:
        fits = x.shape[0] == angles.shape[0] and x.shape[1] % head_dim == 0
        require(fits and angles.shape[1] <= head_dim, "angles that do not fit the heads")
        self._device.rotate(view(x), head_dim, view(angles), interleaved)
        return x

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: _Cache, batch: Batch, scale: float
    ) -> Tensor:
        shape = (batch.slots.numel(), cache.pages.heads * cache.pages.head_dim)
        fits = k.shape == v.shape == shape and q.shape[0] == shape[0]
        require(fits and q.shape[1] % shape[1] == 0, "heads that do not fit the cache")
        out = self._buffers.new(*q.shape)
        self._device.attention(
            *(view(q), view(k), view(v), cache.pages, cache.window, scale),
            *(batch.starts.numel() - 1, ints(batch.starts), ints(batch.positions)),
            *(ints(batch.slots), ints(batch.blocks), ints(batch.block_starts), out.data_ptr()),
        )
        return out
