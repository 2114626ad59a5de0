"""Masks, penalties, sampling and logprobs, on rows of float32 logits."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.topk import (
    KEY_BOUND,
    find_threshold,
    index_of,
    mass_above,
    min_sort_key,
    sort_key,
)
from stoker.ops.interface import sampling, token_table

_NOT_FINITE = constexpr(sampling.NOT_FINITE)
_ALL_MASKED = constexpr(sampling.ALL_MASKED)
_UNSEEN = constexpr(token_table.UNSEEN)
_FLOAT_MAX = constexpr(3.4028234e38)


@triton.jit
def apply_bitmask(
    logits: Value, row_indices: Value, bitmasks: Value, VOCAB: constexpr, BLOCK: constexpr
) -> None:
    """Sets the logit of every token whose bit is clear to -inf."""
    program = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    bitmask = bitmasks + program * ((VOCAB + 7) // 8)
    byte = tl.load(bitmask + token // 8, token < VOCAB, 255).to(tl.int32)
    row = logits + tl.load(row_indices + program).to(tl.int64) * VOCAB
    tl.store(row + token, -float("inf"), ((byte >> (token % 8)) & 1) == 0)


@triton.jit(do_not_specialize=["count"])
def apply_sparse_penalties(
    raw_logits: Value, logits: Value, offsets: Value, adjustments: Value, count: Value,
    BLOCK: constexpr,
) -> None:  # fmt: skip
    """Adjusts the logits at distinct `offsets`.

    Each has three `adjustments`: a bias, a repetition penalty, and an amount to subtract.
    """
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    offset = tl.load(offsets + index, mask, 0)
    logit = tl.load(raw_logits + offset, mask, 0) + tl.load(adjustments + 3 * index, mask, 0)
    repetition = tl.load(adjustments + 3 * index + 1, mask, 1)
    subtracted = tl.load(adjustments + 3 * index + 2, mask, 0)
    tl.store(logits + offset, _penalize(logit, repetition, subtracted), mask)


@triton.jit
def apply_table_penalties(
    logits: Value, token_tables: Value, row_indices: Value, penalties: Value,
    VOCAB: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Adjusts whole rows of logits by the token counts and biases that the device keeps.

    A program has three `row_indices`: its logits, and its counts and biases in `token_tables`,
    negative if it has none. Its `penalties` are repetition, frequency and presence. They are
    float64, as on the host, so that the bits equal those of `apply_sparse_penalties`.
    """
    program = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = token < VOCAB
    pointers = logits + tl.load(row_indices + 3 * program).to(tl.int64) * VOCAB + token
    count_offsets = tl.load(row_indices + 3 * program + 1).to(tl.int64) * VOCAB + token
    bias_offsets = tl.load(row_indices + 3 * program + 2).to(tl.int64) * VOCAB + token
    count = tl.load(token_tables + count_offsets, mask & (count_offsets >= 0), _UNSEEN)
    bias = tl.load(token_tables + bias_offsets, mask & (bias_offsets >= 0), 0)
    logit = tl.load(pointers, mask, 0) + bias
    repetition = tl.load(penalties + 3 * program).to(tl.float32)
    frequency = tl.load(penalties + 3 * program + 1)
    presence = tl.load(penalties + 3 * program + 2)
    subtracted = (frequency * count.to(tl.float64) + presence).to(tl.float32)
    penalized = _penalize(logit, repetition, tl.where(count > 0, subtracted, 0))
    tl.store(pointers, tl.where(count == _UNSEEN, logit, penalized), mask)


@triton.jit
def _penalize(logit: Value, repetition: Value, subtracted: Value) -> Value:
    """Applies the penalties, keeping a masked logit masked and a finite one finite."""
    scaled = tl.where(logit > 0, logit / repetition, logit * repetition)
    scaled = tl.minimum(tl.maximum(scaled, -_FLOAT_MAX / 4), _FLOAT_MAX / 4)
    return tl.where(logit == -float("inf"), logit, scaled - subtracted)


@triton.jit
def sample(
    logits: Value, raw_maxes: Value, row_maxes: Value, settings: Value, seeds: Value,
    processed: Value, token_ids: Value, VOCAB: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Samples one row's token by the Gumbel-max trick, after min-p, top-k and top-p.

    A row's four `settings` are 1 / temperature (0 for greedy), how far below the maximum min-p
    cuts, top-p and top-k. If `processed` is given, it gets the logits that were sampled from.
    """
    program = tl.program_id(0).to(tl.int64)
    row, row_max = logits + program * VOCAB, tl.load(row_maxes + program)
    is_finite = tl.abs(tl.load(raw_maxes + program)) < float("inf")
    if ~is_finite | (row_max == -float("inf")):
        tl.store(token_ids + program, tl.where(is_finite, _ALL_MASKED, _NOT_FINITE))
        return
    inv_temperature = tl.load(settings + 4 * program)
    min_p_margin = tl.load(settings + 4 * program + 1)
    top_p = tl.load(settings + 4 * program + 2)
    top_k = tl.load(settings + 4 * program + 3)
    threshold = min_sort_key(row_max - min_p_margin)
    if top_k > 0:
        threshold = find_threshold(row, VOCAB, threshold, top_k, None, None, BLOCK)
    if top_p < 1:
        total, _, _ = mass_above(row, VOCAB, threshold, row_max, inv_temperature, BLOCK)
        min_mass = tl.maximum(top_p * total, 0.5)  # The top token, of mass 1, always stays.
        threshold = find_threshold(row, VOCAB, threshold, min_mass, row_max, inv_temperature, BLOCK)

    seed = tl.load(seeds + program).to(tl.uint64, bitcast=True)
    best_keys = tl.full((BLOCK,), -KEY_BOUND, tl.int64)
    for start in range(0, VOCAB, BLOCK):
        token = start + tl.arange(0, BLOCK)
        logit = tl.load(row + token, token < VOCAB, -float("inf"))
        is_kept = (sort_key(logit, token) >= threshold) & (logit > -float("inf"))
        score = logit
        if inv_temperature > 0:
            score = (logit - row_max) * inv_temperature - tl.log(_exponential_noise(seed, token))
            logit = tl.minimum(logit * inv_temperature, _FLOAT_MAX)
        if processed is not None:
            pointers = processed + program * VOCAB + token
            tl.store(pointers, tl.where(is_kept, logit, -float("inf")), token < VOCAB)
        best_keys = tl.where(is_kept, tl.maximum(best_keys, sort_key(score, token)), best_keys)
    tl.store(token_ids + program, index_of(tl.max(best_keys, 0)))


@triton.jit
def _exponential_noise(seed: Value, token: Value) -> Value:
    """The reference's exponential variate for a token, from a SplitMix64 hash.

    Small variates win the argmax, so a series keeps them precise in float32.
    """
    x = seed + token.to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    u = (((x ^ x >> 31) >> 12).to(tl.float32) + 0.5) * 2.220446049250313e-16
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return tl.where(u < 1 / 32, series, -tl.log(tl.maximum(1 - u, 1e-8)))


@triton.jit
def logprob_stats(
    logits: Value, row_indices: Value, token_ids: Value, out: Value,
    VOCAB: constexpr, BLOCK: constexpr,
) -> None:  # fmt: skip
    """Stores a token's logit and rank, the row's maximum, and the row's log-sum-exp above that."""
    program = tl.program_id(0).to(tl.int64)
    row = logits + tl.load(row_indices + program).to(tl.int64) * VOCAB
    token = tl.maximum(tl.load(token_ids + program), 0)
    logit = tl.load(row + token)
    maxes = tl.full((BLOCK,), -float("inf"), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        index = start + tl.arange(0, BLOCK)
        maxes = tl.maximum(maxes, tl.load(row + index, index < VOCAB, -float("inf")))
    row_max = tl.max(maxes, 0)
    rank, _, _ = mass_above(row, VOCAB, sort_key(logit, token), None, None, BLOCK)
    total, _, _ = mass_above(row, VOCAB, -KEY_BOUND, row_max, 1.0, BLOCK)
    tl.store(out + 4 * program, logit)
    tl.store(out + 4 * program + 1, rank)
    tl.store(out + 4 * program + 2, row_max)
    tl.store(out + 4 * program + 3, tl.log(total))
