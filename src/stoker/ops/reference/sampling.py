"""Choosing and scoring tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.messages import Logprobs
from stoker.ops.interface.sampling import ALL_MASKED, NOT_FINITE, Ask, Draw, SamplingOps
from stoker.ops.interface.tables import UNSEEN
from stoker.ops.reference.base import ReferenceBase

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_HUGE = torch.finfo(torch.float32).max / 4


class ReferenceSampling(ReferenceBase, SamplingOps):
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
    if draw.mask:
        bits = np.unpackbits(np.frombuffer(draw.mask, np.uint8), count=len(raw), bitorder="little")
        raw.masked_fill_(torch.from_numpy(bits == 0).to(raw.device), -math.inf)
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
    if draw.biases:
        logits += torch.from_numpy(draw.biases.values)
    repeats, penalty = uses(draw.output), draw.repetition_penalty
    seen = uses(draw.prompt) + repeats > 0
    if draw.counts:
        counts = torch.from_numpy(draw.counts.values).long()
        repeats, seen = repeats + counts.clamp(min=0), seen | (counts != UNSEEN)
    scaled = torch.where(logits > 0, logits / penalty, logits * penalty).clamp(-_HUGE, _HUGE)
    logits = torch.where(seen & (logits > -math.inf), scaled, logits)
    logits = logits - draw.frequency_penalty * repeats - draw.presence_penalty * (repeats > 0)
    if draw.allowed:
        logits[uses(draw.allowed) == 0] = -math.inf
    return logits.masked_fill((uses(draw.banned) > 0) | raw.isneginf(), -math.inf)


def _filtered(logits: Tensor, draw: Draw) -> Tensor:
    ranked, order = logits.sort(descending=True, stable=True)
    ranked[(ranked - ranked[0]).exp() < draw.min_p] = -math.inf
    if draw.top_k:
        ranked[draw.top_k :] = -math.inf
    if draw.top_p < 1:
        ranked[1:][ranked.softmax(0).cumsum(0)[:-1] >= draw.top_p] = -math.inf
    return ranked[order.argsort()]


def noise_streams(draws: Sequence[Draw]) -> np.ndarray:
    """Each token's noise is a hash of this and its id."""
    seeds, positions = np.array([(draw.seed, draw.position) for draw in draws], np.uint64).T
    return _mix(_mix(seeds + _GOLDEN) + _GOLDEN * positions)


def _times(draw: Draw, count: int) -> Tensor:
    """An exponential variate for each token."""
    bits = _mix(noise_streams([draw]) + _GOLDEN * np.arange(count, dtype=np.uint64))
    return torch.from_numpy(-np.log1p(-((bits >> np.uint64(12)) + 0.5) * 2.0**-52))


def _mix(x: np.ndarray) -> np.ndarray:  # SplitMix64.
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> np.uint64(31))
