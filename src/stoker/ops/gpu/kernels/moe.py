"""MoE routing, sorting token-expert pairs by expert, and summing the experts' outputs."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.rowwise import sigmoid


@triton.jit
def select_experts(
    logits: Value, correction_bias: Value, topk_ids: Value, topk_weights: Value,
    stride: Value, scaling_factor: Value,
    NUM_EXPERTS: constexpr, TOP_K: constexpr, RENORMALIZE: constexpr, USE_SIGMOID: constexpr,
    NUM_GROUPS: constexpr, TOPK_GROUPS: constexpr, BLOCK_E: constexpr,
) -> None:  # fmt: skip
    """One token's top-k experts and their weights. A group scores as its two best experts."""
    GROUP_SIZE: constexpr = NUM_EXPERTS // NUM_GROUPS
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_E)
    eligible = expert < NUM_EXPERTS
    weights = tl.load(logits + token * stride + expert, eligible, 0).to(tl.float32)
    if USE_SIGMOID:
        weights = sigmoid(weights)
    else:
        weights = tl.where(eligible, weights, -float("inf"))
        weights = tl.exp(weights - tl.max(weights, 0))
        weights /= tl.sum(weights, 0)
    scores = weights
    if correction_bias is not None:
        scores += tl.load(correction_bias + expert, eligible, 0)
    if TOPK_GROUPS < NUM_GROUPS:
        group = expert // GROUP_SIZE
        group_scores = tl.zeros((BLOCK_E,), tl.float32)
        for each in range(NUM_GROUPS):
            is_first = expert == _argmax(scores, group == each)
            is_top2 = is_first | (expert == _argmax(scores, (group == each) & ~is_first))
            top2_sum = tl.sum(tl.where(is_top2, scores, 0), 0)
            group_scores = tl.where(group == each, top2_sum, group_scores)
        excluded = eligible
        for _ in range(TOPK_GROUPS):
            excluded &= group != _argmax(group_scores, excluded) // GROUP_SIZE
        eligible &= ~excluded
    ranks = tl.full((BLOCK_E,), -1, tl.int32)
    for rank in range(TOP_K):
        ranks = tl.where(expert == _argmax(scores, eligible & (ranks < 0)), rank, ranks)
    if RENORMALIZE:
        weights /= tl.sum(tl.where(ranks >= 0, weights, 0), 0) + 1e-20
    tl.store(topk_ids + token * TOP_K + ranks, expert, ranks >= 0)
    tl.store(topk_weights + token * TOP_K + ranks, weights * scaling_factor, ranks >= 0)


@triton.jit
def _argmax(scores: Value, mask: Value) -> Value:
    """The first index of the highest score within `mask`. It is within it even if all are NaN."""
    valid = tl.where(mask & (scores == scores), scores, -float("inf"))
    index = tl.arange(0, scores.shape[0])
    return tl.min(tl.where(mask & (valid == tl.max(valid, 0)), index, scores.shape[0]), 0)


@triton.jit(do_not_specialize=["num_pairs", "first_expert"])
def sort_by_expert(
    topk_ids: Value, sorted_pairs: Value, expert_offsets: Value,
    num_pairs: Value, first_expert: Value, BLOCK: constexpr,
) -> None:  # fmt: skip
    """A stable counting sort of token-expert pairs, with one program for each local expert."""
    local_expert = tl.program_id(0)
    expert = first_expert + local_expert
    offset = 0
    for start in range(0, num_pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_earlier = tl.load(topk_ids + pair, pair < num_pairs, 1 << 30) < expert
        offset += tl.sum(is_earlier.to(tl.int32), 0)
    tl.store(expert_offsets, offset, local_expert == 0)
    for start in range(0, num_pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        matches = (tl.load(topk_ids + pair, pair < num_pairs, -1) == expert).to(tl.int32)
        tl.store(sorted_pairs + offset + tl.cumsum(matches, 0) - 1, pair, matches > 0)
        offset += tl.sum(matches, 0)
    tl.store(expert_offsets + local_expert + 1, offset)


@triton.jit(do_not_specialize=["num_tokens", "first_expert", "num_experts"])
def moe_sum(
    expert_outputs: Value, topk_ids: Value, topk_weights: Value, out: Value,
    num_tokens: Value, first_expert: Value, num_experts: Value,
    TOP_K: constexpr, WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Each token's weighted sum of its local experts' outputs, in the order of `topk_ids`."""
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        local_expert = tl.load(topk_ids + pair, token < num_tokens, -1) - first_expert
        is_local = (local_expert >= 0) & (local_expert < num_experts)
        output = tl.load(expert_outputs + pair * WIDTH + column, is_local & (column < WIDTH), 0)
        acc += output.to(tl.float32) * tl.load(topk_weights + pair, is_local, 0)
    mask = (token < num_tokens) & (column < WIDTH)
    tl.store(out + token * WIDTH + column, acc.to(out.dtype.element_ty), mask)
