"""Choosing experts, sorting rows by them, and adding up what they give."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.rowwise import sigmoid


@triton.jit
def route(
    logits: Value, bias: Value, chosen: Value, weights: Value, stride: Value, scale: Value,
    COUNT: constexpr, CHOSEN: constexpr, NORMALISE: constexpr, SIGMOID: constexpr,
    GROUPS: constexpr, KEPT: constexpr, WIDE: constexpr,
) -> None:  # fmt: skip
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, WIDE)
    free = expert < COUNT
    scores = tl.load(logits + row * stride + expert, free, 0).to(tl.float32)
    if SIGMOID:
        scores = sigmoid(scores)
    else:
        scores = tl.where(free, scores, -float("inf"))
        scores = tl.exp(scores - tl.max(scores, 0))
        scores /= tl.sum(scores, 0)
    ranks = scores
    if bias is not None:
        ranks += tl.load(bias + expert, free, 0)
    if KEPT < GROUPS:
        group, merits = expert // (COUNT // GROUPS), tl.zeros((WIDE,), tl.float32)
        for each in range(GROUPS):
            best = expert == _best(ranks, group == each)
            two = best | (expert == _best(ranks, (group == each) & ~best))
            merits = tl.where(group == each, tl.sum(tl.where(two, ranks, 0), 0), merits)
        closed = free
        for _ in range(KEPT):
            closed &= group != _best(merits, closed) // (COUNT // GROUPS)
        free &= ~closed
    turns = tl.full((WIDE,), -1, tl.int32)
    for turn in range(CHOSEN):
        turns = tl.where(expert == _best(ranks, free & (turns < 0)), turn, turns)
    if NORMALISE:
        scores /= tl.sum(tl.where(turns >= 0, scores, 0), 0) + 1e-20
    tl.store(chosen + row * CHOSEN + turns, expert, turns >= 0)
    tl.store(weights + row * CHOSEN + turns, scores * scale, turns >= 0)


@triton.jit
def _best(ranks: Value, among: Value) -> Value:
    """The first of the highest. It is one of those asked for even if all are NaN."""
    known = tl.where(among & (ranks == ranks), ranks, -float("inf"))
    index = tl.arange(0, ranks.shape[0])
    return tl.min(tl.where(among & (known == tl.max(known, 0)), index, ranks.shape[0]), 0)


@triton.jit(do_not_specialize=["count", "lowest"])
def sort_pairs(
    chosen: Value, pairs: Value, bounds: Value, count: Value, lowest: Value, WIDE: constexpr
) -> None:
    """A program for each expert that is held here."""
    expert, place = tl.program_id(0), 0
    for first in range(0, count, WIDE):
        pair = first + tl.arange(0, WIDE)
        place += tl.sum(
            (tl.load(chosen + pair, pair < count, 1 << 30) < lowest + expert).to(tl.int32), 0
        )
    tl.store(bounds, place, expert == 0)
    for first in range(0, count, WIDE):
        pair = first + tl.arange(0, WIDE)
        own = (tl.load(chosen + pair, pair < count, -1) == lowest + expert).to(tl.int32)
        tl.store(pairs + place + tl.cumsum(own, 0) - 1, pair, own > 0)
        place += tl.sum(own, 0)
    tl.store(bounds + expert + 1, place)


@triton.jit(do_not_specialize=["rows", "lowest", "experts"])
def combine(
    parts: Value, chosen: Value, weights: Value, out: Value,
    rows: Value, lowest: Value, experts: Value,
    CHOSEN: constexpr, WIDTH: constexpr, TALL: constexpr, WIDE: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL)[:, None]
    at = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    total = tl.zeros((TALL, WIDE), tl.float32)
    for turn in tl.static_range(CHOSEN):
        pair = row * CHOSEN + turn
        expert = tl.load(chosen + pair, row < rows, -1) - lowest
        held = (expert >= 0) & (expert < experts)
        part = tl.load(parts + pair * WIDTH + at, held & (at < WIDTH), 0).to(tl.float32)
        total += part * tl.load(weights + pair, held, 0)
    tl.store(out + row * WIDTH + at, total.to(out.dtype.element_ty), (row < rows) & (at < WIDTH))
