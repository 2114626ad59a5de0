"""Attention over paged keys, and over latent rows.

Tiles of keys lie at fixed positions, and one that a row cannot see changes nothing for it. So with
one tile shape and no split, a row's result depends on no other row. The last axis of the grid
splits the keys, by the lengths that it finds in memory, and `merge` joins the parts.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.formats import widen
from stoker.ops.gpu.kernels.pages import exponents_at, rows_at, scaled


@triton.jit(do_not_specialize=["sequences"])
def attend(
    q: Value, cache: Value, exponents: Value, out: Value, sums: Value,
    starts: Value, positions: Value, horizons: Value, blocks: Value, tables: Value,
    sequences: Value, stride: Value, scale: Value,
    HEADS: constexpr, GROUP: constexpr, DIM: constexpr, WINDOW: constexpr, PAGE: constexpr,
    BD: constexpr, BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """A tile's rows are a sequence's tokens times the GROUP of heads that share keys."""
    ROW: constexpr = 2 * HEADS * DIM
    SCALES: constexpr = 0 if exponents is None else 2 * HEADS
    tile, head, sequence = tl.program_id(0), tl.program_id(1), -1
    for some in range(0, sequences, 128):
        each = some + tl.arange(0, 128)
        opening = tl.load(starts + each, each < sequences, 0) * GROUP // BM + each
        sequence += tl.sum(((each < sequences) & (opening <= tile)).to(tl.int32), 0)
    first = tl.load(starts + sequence)
    count = (tl.load(starts + sequence + 1) - first) * GROUP
    done = (tile - first * GROUP // BM - sequence) * BM
    if done >= count:
        return
    r, d = done + tl.arange(0, BM), tl.arange(0, BD)[None, :]
    live, row, query_head = r < count, (first + r // GROUP).to(tl.int64), head * GROUP + r % GROUP
    queries = tl.load(
        q + (row * stride + query_head * DIM)[:, None] + d, live[:, None] & (d < DIM), 0
    )
    horizon = tl.load(horizons + row, live, -1)
    begin, end = 0, tl.max(horizon, 0) + 1
    if WINDOW:
        oldest = tl.load(positions + row, live, 1 << 30) + 1 - WINDOW
        begin = tl.maximum(tl.min(oldest, 0), 0)
    table = blocks + tl.load(tables + sequence)

    top, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, BD), tl.float32)
    low, high = _share(begin, end, BN)
    for some in range(low, high, BN):
        key = some + tl.arange(0, BN)
        held = (key >= begin) & (key < end)
        places = rows_at(cache, table, key, held, PAGE, ROW, SCALES)[:, None] + head * DIM + d
        keys = widen(tl.load(places, held[:, None] & (d < DIM), 0.0), queries.dtype)
        values = widen(tl.load(places + HEADS * DIM, held[:, None] & (d < DIM), 0.0), queries.dtype)
        if SCALES:
            scales = exponents_at(exponents, table, key, held, PAGE, ROW, SCALES) + head * PAGE
            keys, values = scaled(keys, scales, held), scaled(values, scales + HEADS * PAGE, held)
        seen = key[None, :] <= horizon[:, None]
        if WINDOW:
            seen &= key[None, :] >= oldest[:, None]
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        top, total, mixed = _absorb(scores, seen, values, top, total, mixed)
    _finish(out, sums, row * (HEADS * GROUP) + query_head, live, top, total, mixed, DIM)


@triton.jit
def attend_latents(
    absorbed: Value, queries: Value, chosen: Value, cache: Value, exponents: Value,
    out: Value, sums: Value, owners: Value, positions: Value, blocks: Value, tables: Value,
    absorbed_stride: Value, query_stride: Value, scale: Value,
    HEADS: constexpr, QUERY: constexpr, RANK: constexpr, ROPE: constexpr, COUNT: constexpr,
    PAGE: constexpr, BD: constexpr, BR: constexpr, BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """A tile's rows are heads of one token, since each token may have chosen its own keys."""
    SCALES: constexpr = 0 if exponents is None else 2
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BM + tl.arange(0, BM)
    d, r, live = tl.arange(0, BD)[None, :], tl.arange(0, BR)[None, :], head < HEADS
    plain = absorbed + row * absorbed_stride + head[:, None] * RANK + d
    plain = tl.load(plain, live[:, None] & (d < RANK), 0)
    turned = queries + row * query_stride + head[:, None] * QUERY + (QUERY - ROPE) + r
    turned = tl.load(turned, live[:, None] & (r < ROPE), 0)
    end = tl.load(positions + row) + 1
    if chosen is not None:
        end = tl.minimum(end, COUNT)
    table = blocks + tl.load(tables + tl.load(owners + row))

    top, total = tl.full((BM,), -float("inf"), tl.float32), tl.zeros((BM,), tl.float32)
    mixed = tl.zeros((BM, BD), tl.float32)
    low, high = _share(0, end, BN)
    for some in range(low, high, BN):
        key = some + tl.arange(0, BN)
        held = key < end
        if chosen is not None:
            key = tl.load(chosen + row * COUNT + key, held, 0)
        places = rows_at(cache, table, key, held, PAGE, RANK + ROPE, SCALES)[:, None]
        latents = widen(tl.load(places + d, held[:, None] & (d < RANK), 0.0), plain.dtype)
        keys = widen(tl.load(places + RANK + r, held[:, None] & (r < ROPE), 0.0), plain.dtype)
        if SCALES:
            scales = exponents_at(exponents, table, key, held, PAGE, RANK + ROPE, SCALES)
            latents, keys = scaled(latents, scales, held), scaled(keys, scales + PAGE, held)
        scores = tl.dot(turned, tl.trans(keys), input_precision="ieee")
        scores = tl.dot(plain, tl.trans(latents), scores, "ieee") * scale
        top, total, mixed = _absorb(scores, held[None, :], latents, top, total, mixed)
    _finish(out, sums, row * HEADS + head, live, top, total, mixed, RANK)


@triton.jit(do_not_specialize=["splits"])
def merge(
    parts: Value, sums: Value, out: Value, splits: Value,
    DIM: constexpr, TALL: constexpr, WIDE: constexpr,
) -> None:  # fmt: skip
    head, split = tl.program_id(0).to(tl.int64), tl.arange(0, TALL)
    d = tl.program_id(1) * WIDE + tl.arange(0, WIDE)
    logs = tl.load(sums + head * splits + split, split < splits, -float("inf"))
    used = logs != -float("inf")
    weights = tl.where(used, tl.exp2(logs - tl.max(logs, 0)), 0)
    places = parts + (head * splits + split)[:, None] * DIM + d[None, :]
    mixed = tl.sum(tl.load(places, used[:, None] & (d < DIM)[None, :], 0) * weights[:, None], 0)
    total = tl.sum(weights, 0)
    mixed /= tl.where(total == 0, 1, total)
    tl.store(out + head * DIM + d, mixed.to(out.dtype.element_ty), d < DIM)


@triton.jit(do_not_specialize=["first", "stride"])
def index_scores(
    q: Value, weights: Value, cache: Value, out: Value,
    owners: Value, positions: Value, blocks: Value, tables: Value,
    first: Value, stride: Value, q_stride: Value, weight_stride: Value,
    HEADS: constexpr, DIM: constexpr, COUNT: constexpr, PAGE: constexpr, BD: constexpr,
    BM: constexpr, BN: constexpr,
) -> None:  # fmt: skip
    """For the rows from `first` on. A token that may read all its keys needs none."""
    row = first + tl.program_id(0).to(tl.int64)
    end = tl.load(positions + row) + 1
    if end <= COUNT:
        return
    head, d = tl.arange(0, BM)[:, None], tl.arange(0, BD)[None, :]
    queries = tl.load(q + row * q_stride + head * DIM + d, (head < HEADS) & (d < DIM), 0)
    weight = tl.load(weights + row * weight_stride + head, head < HEADS, 0).to(tl.float32)
    table = blocks + tl.load(tables + tl.load(owners + row))
    low, high = _share(0, end, BN)
    for some in range(low, high, BN):
        key = some + tl.arange(0, BN)
        places = rows_at(cache, table, key, key < end, PAGE, DIM)[:, None] + d
        keys = widen(tl.load(places, (key < end)[:, None] & (d < DIM), 0.0), queries.dtype)
        products = tl.maximum(tl.dot(queries, tl.trans(keys), input_precision="ieee"), 0)
        tl.store(out + (row - first) * stride + key, tl.sum(products * weight, 0), key < end)


@triton.jit
def _share(begin: Value, end: Value, BN: constexpr) -> tuple[Value, Value]:
    """This program's whole tiles of these keys."""
    first = begin // BN * BN
    each = tl.cdiv(tl.cdiv(end - first, BN), tl.num_programs(2)) * BN
    low = first + tl.program_id(2) * each
    return low, tl.minimum(low + each, end)


@triton.jit
def _absorb(
    scores: Value, seen: Value, values: Value, top: Value, total: Value, mixed: Value
) -> tuple[Value, Value, Value]:
    """Scores are in bits."""
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(top, tl.max(scores, 1))
    base = tl.where(higher == -float("inf"), 0, higher)
    weights, fading = tl.exp2(scores - base[:, None]), tl.exp2(top - base)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None], "ieee")
    return higher, total * fading + tl.sum(weights, 1), mixed


@triton.jit
def _finish(
    out: Value, sums: Value, head: Value, live: Value, top: Value, total: Value, mixed: Value,
    DIM: constexpr,
) -> None:  # fmt: skip
    place, d = head * tl.num_programs(2) + tl.program_id(2), tl.arange(0, mixed.shape[1])[None, :]
    mixed /= tl.where(total == 0, 1, total)[:, None]
    tl.store(
        out + place[:, None] * DIM + d, mixed.to(out.dtype.element_ty), live[:, None] & (d < DIM)
    )
    if sums is not None:
        tl.store(sums + place, top + tl.log2(total), live)
