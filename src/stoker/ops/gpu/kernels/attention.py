"""Paged attention and multi-head latent attention (MLA), in FlashAttention's online softmax.

Key tiles lie at fixed positions, and a tile that a row cannot see leaves its result unchanged. So
with one tile shape and no split-KV, a row's result depends on no other row. With split-KV, the
grid's last axis divides the keys by the lengths in device memory, and `merge_splits` joins them.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.fp8 import upcast
from stoker.ops.gpu.kernels.kv_cache import apply_scales, exponent_pointers, row_pointers
from stoker.ops.gpu.kernels.rowwise import tanh

LOG2_E = constexpr(1.4426950408889634)


@triton.jit(do_not_specialize=["num_seqs"])
def paged_attention(
    q: Value, cache: Value, exponents: Value, out: Value, lse: Value,
    query_start_loc: Value, positions: Value, last_visible: Value,
    block_ids: Value, seq_offsets: Value, num_seqs: Value, q_stride: Value, scale_log2: Value,
    tanh_scale: Value, sinks: Value,
    NUM_KV_HEADS: constexpr, GROUP: constexpr, HEAD_DIM: constexpr, WINDOW: constexpr,
    IS_CHUNKED: constexpr, PAGE_SIZE: constexpr,
    BLOCK_D: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Attention of one query tile, for one KV head, over the keys in the paged cache.

    A tile's rows are one sequence's tokens times the GROUP query heads that share the KV head.
    `exponents` is None unless the cache is FP8, and `lse` is None unless the keys are split.
    With a soft cap, `scale_log2` applies to tanh(`tanh_scale` * score). Otherwise that is None.
    """
    ROW_SIZE: constexpr = 2 * NUM_KV_HEADS * HEAD_DIM
    NUM_SCALES: constexpr = 0 if exponents is None else 2 * NUM_KV_HEADS
    # A prompt's last tiles see the most keys, so they start first and the short ones fill the end.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // NUM_KV_HEADS, program % NUM_KV_HEADS
    seq = find_sequence(query_start_loc, num_seqs, tile, GROUP, BLOCK_M)
    query_start = tl.load(query_start_loc + seq)
    num_rows = (tl.load(query_start_loc + seq + 1) - query_start) * GROUP
    first_row = (tile - query_start * GROUP // BLOCK_M - seq) * BLOCK_M
    if first_row >= num_rows:
        return
    m, d = first_row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    row_mask = m < num_rows
    token = (query_start + m // GROUP).to(tl.int64)
    head = kv_head * GROUP + m % GROUP
    q_pointers = q + (token * q_stride + head * HEAD_DIM)[:, None] + d
    queries = tl.load(q_pointers, row_mask[:, None] & (d < HEAD_DIM), 0)
    last_key = tl.load(last_visible + token, row_mask, -1)
    key_start, key_end = 0, tl.max(last_key, 0) + 1
    seen_by_all = tl.min(tl.where(row_mask, last_key, 1 << 30), 0) + 1
    if WINDOW:
        position = tl.load(positions + token, row_mask, 1 << 30)
        first_key = position - position % WINDOW if IS_CHUNKED else position + 1 - WINDOW
        key_start = tl.maximum(tl.min(first_key, 0), 0)
    block_table = block_ids + tl.load(seq_offsets + seq)

    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    # A sink is one more key, of the first split, whose value is zero.
    if sinks is not None:  # noqa: SIM102
        if tl.program_id(2) == 0:
            row_max = tl.load(sinks + head) * LOG2_E
            row_sum += 1
    split_start, split_end = _split_range(key_start, key_end, BLOCK_N)
    for tile_start in range(split_start, split_end, BLOCK_N):
        n = tile_start + tl.arange(0, BLOCK_N)
        key_mask = (n >= key_start) & (n < key_end)
        rows = row_pointers(cache, block_table, n, key_mask, PAGE_SIZE, ROW_SIZE, NUM_SCALES)
        k_pointers = rows[:, None] + kv_head * HEAD_DIM + d
        mask = key_mask[:, None] & (d < HEAD_DIM)
        keys = upcast(tl.load(k_pointers, mask, 0.0), queries.dtype)
        values = upcast(tl.load(k_pointers + NUM_KV_HEADS * HEAD_DIM, mask, 0.0), queries.dtype)
        if NUM_SCALES:
            scales = exponent_pointers(
                exponents, block_table, n, key_mask, PAGE_SIZE, ROW_SIZE, NUM_SCALES
            )
            keys = apply_scales(keys, scales + kv_head * PAGE_SIZE, key_mask)
            values = apply_scales(values, scales + (NUM_KV_HEADS + kv_head) * PAGE_SIZE, key_mask)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if tanh_scale is not None:
            scores = tanh(scores * tanh_scale)
        if WINDOW:
            visible = (n[None, :] <= last_key[:, None]) & (n[None, :] >= first_key[:, None])
            scores = tl.where(visible, scores, -float("inf"))
        elif tile_start + BLOCK_N > seen_by_all:  # Only tiles on the diagonal need the causal mask.
            scores = tl.where(n[None, :] <= last_key[:, None], scores, -float("inf"))
        row_max, row_sum, acc = online_softmax(scores, scale_log2, values, row_max, row_sum, acc)
    out_row = token * (NUM_KV_HEADS * GROUP) + head
    _store_output(out, lse, out_row, row_mask, row_max, row_sum, acc, HEAD_DIM)


@triton.jit
def mla_attention(
    q_absorbed: Value, queries: Value, topk_indices: Value, cache: Value, exponents: Value,
    out: Value, lse: Value,
    seq_index: Value, positions: Value, block_ids: Value, seq_offsets: Value,
    absorbed_stride: Value, query_stride: Value, scale_log2: Value,
    NUM_HEADS: constexpr, QUERY_DIM: constexpr, RANK: constexpr, ROPE_DIM: constexpr,
    TOP_K: constexpr, PAGE_SIZE: constexpr,
    BLOCK_D: constexpr, BLOCK_R: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Absorbed MLA for BLOCK_M heads of one token, over all its keys or its `topk_indices`.

    A tile never spans tokens, since in sparse attention each token has its own keys.
    """
    ROW_SIZE: constexpr = RANK + ROPE_DIM
    NUM_SCALES: constexpr = 0 if exponents is None else 2
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    head_mask = head < NUM_HEADS
    d, r = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_R)[None, :]
    nope_pointers = q_absorbed + token * absorbed_stride + head[:, None] * RANK + d
    q_nope = tl.load(nope_pointers, head_mask[:, None] & (d < RANK), 0)
    pe_pointers = queries + token * query_stride + (head[:, None] + 1) * QUERY_DIM - ROPE_DIM + r
    q_pe = tl.load(pe_pointers, head_mask[:, None] & (r < ROPE_DIM), 0)
    num_keys = tl.load(positions + token) + 1
    if topk_indices is not None:
        num_keys = tl.minimum(num_keys, TOP_K)
    block_table = block_ids + tl.load(seq_offsets + tl.load(seq_index + token))

    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    split_start, split_end = _split_range(0, num_keys, BLOCK_N)
    for tile_start in range(split_start, split_end, BLOCK_N):
        n = tile_start + tl.arange(0, BLOCK_N)
        key_mask = n < num_keys
        if topk_indices is not None:
            n = tl.load(topk_indices + token * TOP_K + n, key_mask, 0)
        rows = row_pointers(cache, block_table, n, key_mask, PAGE_SIZE, ROW_SIZE, NUM_SCALES)
        kv_c = tl.load(rows[:, None] + d, key_mask[:, None] & (d < RANK), 0.0)
        k_pe = tl.load(rows[:, None] + RANK + r, key_mask[:, None] & (r < ROPE_DIM), 0.0)
        kv_c, k_pe = upcast(kv_c, q_nope.dtype), upcast(k_pe, q_nope.dtype)
        if NUM_SCALES:
            scales = exponent_pointers(
                exponents, block_table, n, key_mask, PAGE_SIZE, ROW_SIZE, NUM_SCALES
            )
            kv_c = apply_scales(kv_c, scales, key_mask)
            k_pe = apply_scales(k_pe, scales + PAGE_SIZE, key_mask)
        scores = tl.dot(q_pe, tl.trans(k_pe), input_precision="ieee")
        scores = tl.dot(q_nope, tl.trans(kv_c), scores, "ieee")
        scores = tl.where(key_mask[None, :], scores, -float("inf"))
        row_max, row_sum, acc = online_softmax(scores, scale_log2, kv_c, row_max, row_sum, acc)
    _store_output(out, lse, token * NUM_HEADS + head, head_mask, row_max, row_sum, acc, RANK)


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits(
    partial_out: Value, partial_lse: Value, out: Value, num_splits: Value,
    HEAD_DIM: constexpr, BLOCK_S: constexpr, BLOCK_D: constexpr,
) -> None:  # fmt: skip
    """Joins the split-KV outputs of one token's head, weighted by their log-sum-exps."""
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    lse = tl.load(partial_lse + row * num_splits + split, split < num_splits, -float("inf"))
    has_keys = lse != -float("inf")
    weights = tl.where(has_keys, tl.exp2(lse - tl.max(lse, 0)), 0)
    pointers = partial_out + (row * num_splits + split)[:, None] * HEAD_DIM + d[None, :]
    partials = tl.load(pointers, has_keys[:, None] & (d < HEAD_DIM)[None, :], 0)
    acc = tl.sum(partials * weights[:, None], 0)
    total = tl.sum(weights, 0)
    acc /= tl.where(total == 0, 1, total)
    tl.store(out + row * HEAD_DIM + d, acc.to(out.dtype.element_ty), d < HEAD_DIM)


@triton.jit(do_not_specialize=["first_token", "out_stride"])
def indexer_scores(
    q: Value, head_weights: Value, cache: Value, out: Value,
    seq_index: Value, positions: Value, block_ids: Value, seq_offsets: Value,
    first_token: Value, out_stride: Value, q_stride: Value, weight_stride: Value,
    NUM_HEADS: constexpr, HEAD_DIM: constexpr, TOP_K: constexpr, PAGE_SIZE: constexpr,
    BLOCK_D: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """The sparse-attention indexer's score of every key, for the tokens from `first_token` on.

    A token with at most TOP_K keys attends to them all, so it is skipped.
    """
    token = first_token + tl.program_id(0).to(tl.int64)
    num_keys = tl.load(positions + token) + 1
    if num_keys <= TOP_K:
        return
    head, d = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    head_mask = head < NUM_HEADS
    queries = tl.load(q + token * q_stride + head * HEAD_DIM + d, head_mask & (d < HEAD_DIM), 0)
    weights = tl.load(head_weights + token * weight_stride + head, head_mask, 0).to(tl.float32)
    block_table = block_ids + tl.load(seq_offsets + tl.load(seq_index + token))
    split_start, split_end = _split_range(0, num_keys, BLOCK_N)
    for tile_start in range(split_start, split_end, BLOCK_N):
        n = tile_start + tl.arange(0, BLOCK_N)
        key_mask = n < num_keys
        rows = row_pointers(cache, block_table, n, key_mask, PAGE_SIZE, HEAD_DIM)
        keys = tl.load(rows[:, None] + d, key_mask[:, None] & (d < HEAD_DIM), 0.0)
        keys = upcast(keys, queries.dtype)
        scores = tl.maximum(tl.dot(queries, tl.trans(keys), input_precision="ieee"), 0)
        out_pointers = out + (token - first_token) * out_stride + n
        tl.store(out_pointers, tl.sum(scores * weights, 0), key_mask)


@triton.jit
def find_sequence(
    query_start_loc: Value, num_seqs: Value, tile: Value, GROUP: constexpr, BLOCK_M: constexpr
) -> Value:
    """The owner of a tile. Sequence s has those from query_start_loc[s] * GROUP // BLOCK_M + s."""
    seq = -1
    for seq_start in range(0, num_seqs, 128):
        seqs = seq_start + tl.arange(0, 128)
        first_tiles = tl.load(query_start_loc + seqs, seqs < num_seqs, 0) * GROUP // BLOCK_M + seqs
        seq += tl.sum(((seqs < num_seqs) & (first_tiles <= tile)).to(tl.int32), 0)
    return seq


@triton.jit
def _split_range(key_start: Value, key_end: Value, BLOCK_N: constexpr) -> tuple[Value, Value]:
    """The keys that this program's split reads. Splits begin at tile boundaries."""
    aligned_start = key_start // BLOCK_N * BLOCK_N
    split_size = tl.cdiv(tl.cdiv(key_end - aligned_start, BLOCK_N), tl.num_programs(2)) * BLOCK_N
    split_start = aligned_start + tl.program_id(2) * split_size
    return split_start, tl.minimum(split_start + split_size, key_end)


@triton.jit
def online_softmax(
    scores: Value, scale_log2: Value, values: Value, row_max: Value, row_sum: Value, acc: Value
) -> tuple[Value, Value, Value]:
    """Adds one key tile to the running maximum, sum and output. Masked scores are -inf."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale_log2)
    shift = tl.where(new_max == -float("inf"), 0, new_max)
    probs = tl.exp2(scores * scale_log2 - shift[:, None])
    rescale = tl.exp2(row_max - shift)
    acc = tl.dot(probs.to(values.dtype), values, acc * rescale[:, None], "ieee")
    return new_max, row_sum * rescale + tl.sum(probs, 1), acc


@triton.jit
def _store_output(
    out: Value, lse: Value, row: Value, row_mask: Value, row_max: Value, row_sum: Value, acc: Value,
    HEAD_DIM: constexpr,
) -> None:  # fmt: skip
    """Normalizes and stores this split's output, and its base-2 log-sum-exp if keys are split."""
    index = row * tl.num_programs(2) + tl.program_id(2)
    d = tl.arange(0, acc.shape[1])[None, :]
    acc /= tl.where(row_sum == 0, 1, row_sum)[:, None]
    mask = row_mask[:, None] & (d < HEAD_DIM)
    tl.store(out + index[:, None] * HEAD_DIM + d, acc.to(out.dtype.element_ty), mask)
    if lse is not None:
        tl.store(lse + index, row_max + tl.log2(row_sum), row_mask)
