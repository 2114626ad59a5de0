"""The sampler and logprobs in plain torch, one row at a time."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.ipc.engine_messages import Logprobs
from stoker.ops.interface.sampling import (
    ALL_MASKED,
    NOT_FINITE,
    LogprobRequest,
    SamplingMetadata,
    SamplingOps,
)
from stoker.ops.interface.token_table import UNSEEN
from stoker.ops.reference.base import ReferenceBase

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MAX_LOGIT = torch.finfo(torch.float32).max / 4


class ReferenceSampling(ReferenceBase, SamplingOps):
    """The sampler in plain torch. It uses the same noise as the kernels, so tokens agree."""

    def sample(
        self, logits: Tensor, metadata: Sequence[SamplingMetadata], keep_processed: bool = False
    ) -> list[int]:
        return [
            _sample_row(row, params, keep_processed)
            for row, params in zip(logits, metadata, strict=True)
        ]

    def compute_logprobs(
        self, logits: Tensor, logprob_requests: Sequence[LogprobRequest], normalize: bool = True
    ) -> list[Logprobs]:
        results = []
        for row, token, count, token_ids in logprob_requests:
            if not logits[row].max().isfinite():
                results.append(Logprobs(math.nan, 0, (), ()))
                continue
            order = logits[row].argsort(descending=True, stable=True)
            values = logits[row].log_softmax(0) if normalize else logits[row]
            rank = int((order == token).nonzero()) + 1
            best = torch.tensor(token_ids) if token_ids else order[:count]
            results.append(
                Logprobs(
                    float(values[token]), rank, tuple(best.tolist()), tuple(values[best].tolist())
                )
            )
        return results


def _sample_row(raw: Tensor, params: SamplingMetadata, keep_processed: bool) -> int:
    if not raw.max().isfinite():
        return NOT_FINITE
    if params.grammar_bitmask:
        bits = np.unpackbits(
            np.frombuffer(params.grammar_bitmask, np.uint8), count=len(raw), bitorder="little"
        )
        raw.masked_fill_(torch.from_numpy(bits == 0).to(raw.device), -math.inf)
    logits = _process_logits(raw, params)
    if logits.max() == -math.inf:
        return ALL_MASKED
    if params.temperature > 0:
        logits = _filter_logits(logits.double() / params.temperature, params)
    if keep_processed:
        raw[:] = logits
    if params.temperature > 0:
        return int((logits - _exponential_noise(params, len(raw)).log()).argmax())  # Gumbel-max.
    return int(logits.argmax())


def _process_logits(raw: Tensor, params: SamplingMetadata) -> Tensor:
    """Apply logit bias, penalties, and the allowed and banned ids to a copy of `raw`."""

    def count_tokens(ids: Sequence[int]) -> Tensor:
        return torch.tensor(ids, dtype=torch.long).bincount(minlength=len(raw))

    logits = raw.clone()
    for token, bias in params.logit_bias:
        logits[token] += bias
    if params.bias_table:
        logits += torch.from_numpy(params.bias_table.values)
    repeats = count_tokens(params.output_token_ids)
    penalty = params.repetition_penalty
    seen = count_tokens(params.prompt_token_ids) + repeats > 0
    if params.count_table:
        counts = torch.from_numpy(params.count_table.values).long()
        repeats += counts.clamp(min=0)
        seen |= counts != UNSEEN
    scaled = torch.where(logits > 0, logits / penalty, logits * penalty).clamp(
        -_MAX_LOGIT, _MAX_LOGIT
    )
    logits = torch.where(seen & (logits > -math.inf), scaled, logits)
    is_present = (repeats > 0).float()
    logits = logits - params.frequency_penalty * repeats - params.presence_penalty * is_present
    if params.allowed_token_ids:
        logits[count_tokens(params.allowed_token_ids) == 0] = -math.inf
    return logits.masked_fill(
        (count_tokens(params.banned_token_ids) > 0) | raw.isneginf(), -math.inf
    )


def _filter_logits(logits: Tensor, params: SamplingMetadata) -> Tensor:
    """Apply min-p, top-k and top-p, in that order."""
    ranked, order = logits.sort(descending=True, stable=True)
    ranked[(ranked - ranked[0]).exp() < params.min_p] = -math.inf
    if params.top_k:
        ranked[params.top_k :] = -math.inf
    if params.top_p < 1:
        ranked[1:][ranked.softmax(0).cumsum(0)[:-1] >= params.top_p] = -math.inf
    return ranked[order.argsort()]


def noise_seeds(metadata: Sequence[SamplingMetadata]) -> np.ndarray:
    """A hash of each row's seed and position. A token's noise is a hash of this and its id."""
    seeds, positions = np.array(
        [(params.seed, params.position) for params in metadata], np.uint64
    ).T
    return _splitmix64(_splitmix64(seeds + _GOLDEN_GAMMA) + _GOLDEN_GAMMA * positions)


def _exponential_noise(params: SamplingMetadata, count: int) -> Tensor:
    """An exponential variate for each token."""
    bits = _splitmix64(noise_seeds([params]) + _GOLDEN_GAMMA * np.arange(count, dtype=np.uint64))
    return torch.from_numpy(-np.log1p(-((bits >> np.uint64(12)) + 0.5) * 2.0**-52))


def _splitmix64(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ x >> np.uint64(31))
