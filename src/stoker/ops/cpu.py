"""The operations on our own kernels. Activations are float32, whatever the weights are."""

import ctypes
import itertools
import mmap
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker import system
from stoker.config import CACHE_BYTES, DTYPE_BYTES, CacheDtype
from stoker.messages import Logprobs
from stoker.ops import _kernels
from stoker.ops.interface import Ask, Batch, Draw, Layout, Ops, PagedKV
from stoker.pulse import Pulse

_NATIVE = {getattr(torch, name): getattr(_kernels.Dtype, name) for name in DTYPE_BYTES}
_BITS = {"int8": 8, "int4": 4}


class _Cache(NamedTuple):
    pages: _kernels.Cache
    window: int


class _Buffers:
    """Memory for activations that is reused and never returned.

    Recorded steps can therefore keep their addresses, and no step pays for page faults twice.
    """

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def new(self, rows: int, width: int) -> Tensor:
        count = rows * width
        fitting = [i for i, buffer in enumerate(self._free) if len(buffer) >= count]
        if fitting:
            buffer = self._free.pop(min(fitting, key=lambda i: len(self._free[i])))
        else:
            memory = mmap.mmap(-1, 4 << count.bit_length(), flags=mmap.MAP_PRIVATE)
            buffer = np.frombuffer(memory, np.float32)
        # The tensor and all its views keep this array alive.
        lease = buffer[:count].reshape(rows, width)
        weakref.finalize(lease, self._free.append, buffer)
        return torch.from_numpy(lease)


class CpuOps(Ops):
    def __init__(self, isa: str, threads: int) -> None:
        self.description = f"{isa} kernels on {threads} thread{'s' * (threads > 1)}"
        self._isa, self._threads = isa, threads
        self._device = _kernels.Device(isa, threads, 0)
        self._buffers = _Buffers()
        self._memory: list[mmap.mmap] = []

    def matrices(self, layouts: Sequence[Layout]) -> list[_kernels.Matrix]:
        sizes = list(map(self.matrix_bytes, layouts))
        addresses = itertools.accumulate(sizes, initial=self._reserve(sum(sizes)))
        return list(map(_matrix, layouts, addresses))

    def matrix_bytes(self, layout: Layout) -> int:
        return _matrix(layout, 0).bytes

    def fill(self, matrix: _kernels.Matrix, first: int, rows: Tensor) -> None:
        count, inputs = rows.shape
        fits = inputs == matrix.inputs and 0 <= first <= matrix.outputs - count
        _require(fits and rows.is_contiguous(), "rows that do not fit the matrix")
        self._device.pack(rows.data_ptr(), _NATIVE[rows.dtype], first, count, matrix)

    def seal(self) -> None:
        self._device = _kernels.Device(self._isa, 1, 0)
        for memory in self._memory:
            system.make_read_only(memory)

    def start(self, pulse: Pulse) -> None:
        self._pulse = pulse  # The kernels hold its address.
        self._device = _kernels.Device(self._isa, self._threads, pulse.counter_address)

    def cache(self, kind: PagedKV, blocks: int, block_size: int, dtype: CacheDtype) -> _Cache:
        _require(block_size % _kernels.PANEL == 0 and kind.head_dim % 2 == 0, "an uneven block")
        address = self._reserve(blocks * block_size * self.cache_bytes(kind, dtype))
        native = getattr(_kernels.Dtype, dtype)
        pages = _kernels.Cache(address, native, block_size, kind.heads, kind.head_dim)
        return _Cache(pages, kind.window or 0)

    def cache_bytes(self, kind: PagedKV, dtype: CacheDtype) -> int:
        values = kind.head_dim + _round_up(kind.head_dim, _kernels.PANEL)
        return kind.heads * values * CACHE_BYTES[dtype]

    def embed(self, table: _kernels.Matrix, ids: Tensor) -> Tensor:
        out = self._buffers.new(ids.numel(), table.inputs)
        self._device.embed(table, _ints(ids), _view(out))
        return out

    def linear(self, x: Tensor, weight: _kernels.Matrix, bias: Tensor | None = None) -> Tensor:
        _require(x.shape[1] == weight.inputs, "rows that do not fit the matrix")
        out = self._buffers.new(x.shape[0], weight.outputs)
        self._device.linear(_view(x), weight, 0 if bias is None else _floats(bias), out.data_ptr())
        return out

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        _require(x.shape[1] % gain.numel() == 0, "rows that do not fit the gain")
        out = self._buffers.new(*x.shape)
        self._device.rms_norm(_view(x), _floats(gain), gain.numel(), eps, _view(out))
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        out = self._buffers.new(gate_up.shape[0], gate_up.shape[1] // 2)
        self._device.silu_mul(_view(gate_up), _view(out))
        return out

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        _require(a.shape == b.shape, "terms of different shapes")
        out = self._buffers.new(*a.shape)
        self._device.add(_view(a), _view(b), _view(out))
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._buffers.new(rows.numel(), x.shape[1])
        self._device.take(_view(x), _ints(rows), _view(out))
        return out

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._buffers.new(positions.numel(), 2 * frequencies.numel())
        self._device.angles(_ints(positions), _floats(frequencies), scale, _view(out))
        return out

    def rotate(self, x: Tensor, head_dim: int, angles: Tensor, interleaved: bool) -> Tensor:
        fits = x.shape[0] == angles.shape[0] and x.shape[1] % head_dim == 0
        _require(fits and angles.shape[1] <= head_dim, "angles that do not fit the heads")
        self._device.rotate(_view(x), head_dim, _view(angles), interleaved)
        return x

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: _Cache, batch: Batch, scale: float
    ) -> Tensor:
        shape = (batch.slots.numel(), cache.pages.heads * cache.pages.head_dim)
        fits = k.shape == v.shape == shape and q.shape[0] == shape[0]
        _require(fits and q.shape[1] % shape[1] == 0, "heads that do not fit the cache")
        out = self._buffers.new(*q.shape)
        self._device.attention(
            *(_view(q), _view(k), _view(v), cache.pages, cache.window, scale),
            *(batch.starts.numel() - 1, _ints(batch.starts), _ints(batch.positions)),
            *(_ints(batch.slots), _ints(batch.blocks), _ints(batch.block_starts), out.data_ptr()),
        )
        return out

    def sample(self, logits: Tensor, draws: Sequence[Draw], keep: bool = False) -> list[int]:
        _require(logits.shape[0] == len(draws), "a row without a draw")
        return self._device.sample(_view(logits), [_kernels.Draw(*draw) for draw in draws], keep)

    def score(self, logits: Tensor, asks: Sequence[Ask], normalise: bool = True) -> list[Logprobs]:
        count, width = logits.shape
        for ask in asks:
            fits = all(0 <= token < width for token in (ask.token, *ask.named))
            _require(fits and 0 <= ask.row < count, "a bad index")
        scores = self._device.score(_view(logits), [_kernels.Ask(*ask) for ask in asks], normalise)
        return [Logprobs(s.value, s.rank, s.top_ids, s.top_values) for s in scores]

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        recording = _kernels.Recording()
        self._device.record(recording)
        try:
            result = step()
        finally:
            self._device.record(None)
        # An alias that holds no lease, or every recording would keep a buffer to itself.
        floats = (ctypes.c_float * result.numel()).from_address(_floats(result))
        alias = torch.frombuffer(floats, dtype=torch.float32).view(result.shape)

        def replay() -> Tensor:
            self._device.replay(recording)
            return alias

        return result, replay

    def _reserve(self, count: int) -> int:
        self._memory.append(system.reserve(count))
        return system.address_of(self._memory[-1])


def _matrix(layout: Layout, address: int) -> _kernels.Matrix:
    outputs, inputs, kind = layout
    _require(inputs % 2 == 0 and max(outputs, inputs) < 2**30, "a matrix that they cannot pack")
    bits = _BITS.get(kind, 0)
    native = getattr(_kernels.Dtype, "float32" if bits else kind)
    return _kernels.Matrix(address, native, bits, outputs, inputs)


def _require(condition: bool, problem: str) -> None:
    # The kernels trust their arguments, so a model's mistake must stop here.
    if not condition:
        raise ValueError(f"The CPU kernels were given {problem}.")


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _view(x: Tensor) -> tuple[int, int, int, int]:
    (rows, width), (stride, step) = x.shape, x.stride()
    _require(x.dtype is torch.float32 and step == 1, "rows that are not contiguous float32")
    return x.data_ptr(), rows, width, stride


def _floats(x: Tensor) -> int:
    _require(x.dtype is torch.float32 and x.is_contiguous(), "values that are not float32")
    return x.data_ptr()


def _ints(x: Tensor) -> int:
    _require(x.dtype is torch.int32 and x.is_contiguous(), "indices that are not int32")
    return x.data_ptr()
