"""Choosing and scoring tokens in rows of float32 logits."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.ranking import BEYOND, cut, lowest_rank, rank_of, weigh
from stoker.ops.interface import sampling, tables

NOT_FINITE, ALL_MASKED = constexpr(sampling.NOT_FINITE), constexpr(sampling.ALL_MASKED)
UNSEEN = constexpr(tables.UNSEEN)
_LARGEST = constexpr(3.4028234e38)


@triton.jit
def mask(logits: Value, rows: Value, bits: Value, VOCAB: constexpr, WIDE: constexpr) -> None:
    own = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    byte = tl.load(bits + own * ((VOCAB + 7) // 8) + token // 8, token < VOCAB, 255).to(tl.int32)
    row = logits + tl.load(rows + own).to(tl.int64) * VOCAB
    tl.store(row + token, -float("inf"), (byte >> token % 8 & 1) == 0)


@triton.jit(do_not_specialize=["count"])
def adjust(
    raw: Value, logits: Value, places: Value, changes: Value, count: Value, WIDE: constexpr
) -> None:
    """Each place, which occurs once, has a bias, a penalty that scales and one that subtracts."""
    each = tl.program_id(0).to(tl.int64) * WIDE + tl.arange(0, WIDE)
    live = each < count
    place = tl.load(places + each, live, 0)
    value = tl.load(raw + place, live, 0) + tl.load(changes + 3 * each, live, 0)
    repetition = tl.load(changes + 3 * each + 1, live, 1)
    subtracted = tl.load(changes + 3 * each + 2, live, 0)
    tl.store(logits + place, _penalised(value, repetition, subtracted), live)


@triton.jit
def adjust_by_tables(
    logits: Value, values: Value, rows: Value, penalties: Value, VOCAB: constexpr, WIDE: constexpr
) -> None:
    """`rows` are a row of logits, its counts and its biases in `values`; below 0 there is none.

    `penalties` are repetition, frequency and presence, in float64 as the host's are for `adjust`.
    """
    own = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    live = token < VOCAB
    place = logits + tl.load(rows + 3 * own).to(tl.int64) * VOCAB + token
    counts = tl.load(rows + 3 * own + 1).to(tl.int64) * VOCAB + token
    biases = tl.load(rows + 3 * own + 2).to(tl.int64) * VOCAB + token
    uses = tl.load(values + counts, live & (counts >= 0), UNSEEN)
    bias = tl.load(values + biases, live & (biases >= 0), 0)
    value = tl.load(place, live, 0) + bias
    repetition = tl.load(penalties + 3 * own).to(tl.float32)
    frequency, presence = tl.load(penalties + 3 * own + 1), tl.load(penalties + 3 * own + 2)
    subtracted = tl.where(uses > 0, (frequency * uses.to(tl.float64) + presence).to(tl.float32), 0)
    tl.store(
        place, tl.where(uses == UNSEEN, value, _penalised(value, repetition, subtracted)), live
    )


@triton.jit
def _penalised(value: Value, repetition: Value, subtracted: Value) -> Value:
    scaled = tl.where(value > 0, value / repetition, value * repetition)
    scaled = tl.minimum(tl.maximum(scaled, -_LARGEST / 4), _LARGEST / 4)
    return tl.where(value == -float("inf"), value, scaled - subtracted)


@triton.jit
def choose(
    logits: Value, raw_tops: Value, tops: Value, settings: Value, streams: Value, kept: Value,
    tokens: Value, VOCAB: constexpr, WIDE: constexpr,
) -> None:  # fmt: skip
    """Settings are 1 / temperature or 0, how far min-p reaches below the top, top-p and top-k."""
    own = tl.program_id(0).to(tl.int64)
    row, top = logits + own * VOCAB, tl.load(tops + own)
    finite = tl.abs(tl.load(raw_tops + own)) < float("inf")
    if ~finite | (top == -float("inf")):
        tl.store(tokens + own, tl.where(finite, ALL_MASKED, NOT_FINITE))
        return
    coldness, reach = tl.load(settings + 4 * own), tl.load(settings + 4 * own + 1)
    top_p, top_k = tl.load(settings + 4 * own + 2), tl.load(settings + 4 * own + 3)
    least = lowest_rank(top - reach)
    if top_k > 0:
        least = cut(row, VOCAB, least, top_k, None, None, WIDE)
    if top_p < 1:
        total, _, _ = weigh(row, VOCAB, least, top, coldness, WIDE)
        least = cut(row, VOCAB, least, tl.maximum(top_p * total, 0.5), top, coldness, WIDE)

    stream = tl.load(streams + own).to(tl.uint64, bitcast=True)
    winners = tl.full((WIDE,), -BEYOND, tl.int64)
    for first in range(0, VOCAB, WIDE):
        token = first + tl.arange(0, WIDE)
        value = tl.load(row + token, token < VOCAB, -float("inf"))
        running = (rank_of(value, token) >= least) & (value > -float("inf"))
        score = value
        if coldness > 0:
            score = (value - top) * coldness - tl.log(_time(stream, token))
            value = tl.minimum(value * coldness, _LARGEST)
        if kept is not None:
            tl.store(
                kept + own * VOCAB + token, tl.where(running, value, -float("inf")), token < VOCAB
            )
        winners = tl.where(running, tl.maximum(winners, rank_of(score, token)), winners)
    tl.store(tokens + own, (~tl.max(winners, 0) & (1 << 30) - 1).to(tl.int32))


@triton.jit
def _time(stream: Value, token: Value) -> Value:
    """The reference's exponential variate. The shortest win, so those are the precise ones."""
    x = stream + token.to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    u = (((x ^ x >> 31) >> 12).to(tl.float32) + 0.5) * 2.220446049250313e-16
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))
    return tl.where(u < 1 / 32, series, -tl.log(tl.maximum(1 - u, 1e-8)))


@triton.jit
def measure(
    logits: Value, rows: Value, tokens: Value, out: Value, VOCAB: constexpr, WIDE: constexpr
) -> None:
    """For each: the token's logit, its place from 1, and the row's top and log-sum above that."""
    own = tl.program_id(0).to(tl.int64)
    row, token = logits + tl.load(rows + own).to(tl.int64) * VOCAB, tl.load(tokens + own)
    token = tl.maximum(token, 0)
    value = tl.load(row + token)
    tops = tl.full((WIDE,), -float("inf"), tl.float32)
    for first in range(0, VOCAB, WIDE):
        each = first + tl.arange(0, WIDE)
        tops = tl.maximum(tops, tl.load(row + each, each < VOCAB, -float("inf")))
    top = tl.max(tops, 0)
    place, _, _ = weigh(row, VOCAB, rank_of(value, token), None, None, WIDE)
    total, _, _ = weigh(row, VOCAB, -BEYOND, top, 1.0, WIDE)
    tl.store(out + 4 * own, value)
    tl.store(out + 4 * own + 1, place)
    tl.store(out + 4 * own + 2, top)
    tl.store(out + 4 * own + 3, tl.log(total))
