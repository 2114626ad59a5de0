"""The operations in plain torch: the oracle for the kernels.

Torch chooses its order of summation by shape, so results here depend slightly on the batch.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker import system
from stoker.config import CACHE_BYTES, CacheDtype
from stoker.errors import UsageError
from stoker.messages import Logprobs
from stoker.ops.interface import ALL_MASKED, NOT_FINITE, Ask, Batch, Draw, Layout, Ops, PagedKV
from stoker.pulse import Pulse

_TORCH = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HUGE = torch.finfo(torch.float32).max / 4


class _Cache(NamedTuple):
    keys: Tensor  # [blocks, block size, heads, head_dim]
    values: Tensor
    window: int | None


class ReferenceOps(Ops):
    def __init__(self, threads: int) -> None:
        self.description = "reference operations (slow, and not bit-exact across batches)"
        self._threads = threads
        self._tick: Callable[[], None] = lambda: None

    def seal(self) -> None:
        torch.set_num_threads(1)

    def start(self, pulse: Pulse) -> None:
        torch.set_num_threads(self._threads)
        self._tick = pulse.tick

    def matrices(self, layouts: Sequence[Layout]) -> list[Tensor]:
        return [torch.empty(n, k, dtype=_TORCH[kind]) for n, k, kind in layouts]

    def matrix_bytes(self, layout: Layout) -> int:
        if layout.format not in _TORCH:
            raise UsageError(
                "--quantization needs the native kernels.", "Unset STOKER_CPU_KERNELS."
            )
        return layout.outputs * layout.inputs * _TORCH[layout.format].itemsize

    def fill(self, matrix: Tensor, first: int, rows: Tensor) -> None:
        matrix[first : first + len(rows)] = rows

    def cache(self, kind: PagedKV, blocks: int, block_size: int, dtype: CacheDtype) -> _Cache:
        shape = (2, blocks, block_size, kind.heads, kind.head_dim)
        memory = system.reserve(math.prod(shape) * CACHE_BYTES[dtype])
        both = torch.frombuffer(memory, dtype=_TORCH[dtype], count=math.prod(shape))
        return _Cache(both.view(shape)[0], both.view(shape)[1], kind.window)

    def cache_bytes(self, kind: PagedKV, dtype: CacheDtype) -> int:
        return 2 * kind.heads * kind.head_dim * CACHE_BYTES[dtype]

    def embed(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[ids].float()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self._tick()
        return torch.nn.functional.linear(x, weight.float(), bias)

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
            new = new.clamp(-448, 448) if stored.dtype == _TORCH["fp8"] else new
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

    def sample(self, logits: Tensor, draws: Sequence[Draw], keep: bool = False) -> list[int]:
        return [_choose(row, draw, keep) for row, draw in zip(logits, draws, strict=True)]

    def score(self, logits: Tensor, asks: Sequence[Ask], normalise: bool = True) -> list[Logprobs]:
        scores = []
        for row, token, count, named in asks:
            if not logits[row].max().isfinite():
                scores.append(Logprobs(math.nan, 0, [], []))
                continue
            order = logits[row].argsort(descending=True, stable=True)
            values = logits[row].log_softmax(0) if normalise else logits[row]
            rank, best = (
                int((order == token).nonzero()) + 1,
                torch.tensor(named) if named else order[:count],
            )
            scores.append(
                Logprobs(float(values[token]), rank, best.tolist(), values[best].tolist())
            )
        return scores


def _choose(raw: Tensor, draw: Draw, keep: bool) -> int:
    if not raw.max().isfinite():
        return NOT_FINITE
    logits = _constrained(raw, draw)
    if logits.max() == -math.inf:
        return ALL_MASKED
    if draw.temperature > 0:
        logits = _filtered(logits.double() / draw.temperature, draw)
    if keep:
        raw[:] = logits
    return int((logits - _times(draw, len(raw)).log() * (draw.temperature > 0)).argmax())


def _constrained(raw: Tensor, draw: Draw) -> Tensor:
    def uses(ids: Sequence[int]) -> Tensor:
        return torch.tensor(ids, dtype=torch.long).bincount(minlength=len(raw))

    logits = raw.clone()
    for token, bias in draw.bias:
        logits[token] += bias
    repeats, penalty = uses(draw.output), draw.repetition_penalty
    scaled = torch.where(logits > 0, logits / penalty, logits * penalty).clamp(-_HUGE, _HUGE)
    logits = torch.where(uses(draw.prompt) + repeats > 0, scaled, logits)
    logits = logits - draw.frequency_penalty * repeats - draw.presence_penalty * (repeats > 0)
    if draw.allowed:
        logits[uses(draw.allowed) == 0] = -math.inf
    return logits.masked_fill(uses(draw.banned) > 0, -math.inf)


def _filtered(logits: Tensor, draw: Draw) -> Tensor:
    ranked, order = logits.sort(descending=True, stable=True)
    ranked[(ranked - ranked[0]).exp() < draw.min_p] = -math.inf
    if draw.top_k:
        ranked[draw.top_k :] = -math.inf
    if draw.top_p < 1:
        ranked[1:][ranked.softmax(0).cumsum(0)[:-1] >= draw.top_p] = -math.inf
    return ranked[order.argsort()]


def _times(draw: Draw, count: int) -> Tensor:
    """An exponential variate for each token, hashed from the seed and the position."""

    def mix(x: np.ndarray) -> np.ndarray:  # SplitMix64.
        x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        return np.asarray(x ^ x >> np.uint64(31))

    seed, position = np.array([[draw.seed], [draw.position]], np.uint64)
    stream = mix(mix(seed + _GOLDEN) + _GOLDEN * position)
    bits = mix(stream + _GOLDEN * np.arange(count, dtype=np.uint64)) >> np.uint64(12)
    return torch.from_numpy(-np.log1p(-(bits + 0.5) * 2.0**-52))
