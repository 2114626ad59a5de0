"""The causal convolution, and the recurrence of linear attention.

Prefill also goes token by token, so that chunking changes no bit. A step may write the state slot
that it reads. So `causal_conv1d` only reads slots, and saves a copy of their state for the kernel
that writes them, and in `linear_attention` each part of a state belongs to one program.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.rowwise import sigmoid


@triton.jit(do_not_specialize=["num_tokens"])
def causal_conv1d(
    x: Value, conv_weight: Value, slots: Value, out: Value, saved_conv_state: Value,
    seq_index: Value, query_start_loc: Value, read_slots: Value, num_tokens: Value, x_stride: Value,
    KERNEL_SIZE: constexpr, SLOT_SIZE: constexpr, APPLY_SILU: constexpr,
    WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """A depthwise convolution. Inputs from before this step come from the state slot."""
    STATE_LEN: constexpr = KERNEL_SIZE - 1
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channel = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask = (token < num_tokens) & (channel < WIDTH)
    seq = tl.load(seq_index + token, token < num_tokens, 0).to(tl.int64)
    first_token = tl.load(query_start_loc + seq)
    slot = tl.load(read_slots + seq).to(tl.int64)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for tap in tl.static_range(KERNEL_SIZE):
        index = token - first_token + tap  # Counted from the oldest input that the slot holds.
        state_pointers = slots + slot * SLOT_SIZE + index * WIDTH + channel
        old = tl.load(state_pointers, mask & (index < STATE_LEN) & (slot >= 0), 0)
        x_pointers = x + (token + tap - STATE_LEN) * x_stride + channel
        new = tl.load(x_pointers, mask & (index >= STATE_LEN), 0)
        weight = tl.load(conv_weight + tap * WIDTH + channel, channel < WIDTH, 0)
        acc += (old + new.to(tl.float32)) * weight
        if tap < STATE_LEN:
            saved_pointers = saved_conv_state + (seq * KERNEL_SIZE + tap) * WIDTH + channel
            tl.store(saved_pointers, old, mask & (token == first_token))
    if APPLY_SILU:
        acc *= sigmoid(acc)
    tl.store(out + token * WIDTH + channel, acc, mask)


@triton.jit(do_not_specialize=["num_tokens"])
def write_conv_state(
    x: Value, saved_conv_state: Value, slots: Value,
    seq_index: Value, query_start_loc: Value, write_slots: Value, num_tokens: Value,
    x_stride: Value, KERNEL_SIZE: constexpr, SLOT_SIZE: constexpr,
    WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Stores the last inputs, up to each token that has a write slot, in that slot."""
    STATE_LEN: constexpr = KERNEL_SIZE - 1
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    channel = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    slot = tl.load(write_slots + token, token < num_tokens, -1).to(tl.int64)
    mask = (slot >= 0) & (channel < WIDTH)
    seq = tl.load(seq_index + token, token < num_tokens, 0).to(tl.int64)
    first_token = tl.load(query_start_loc + seq)
    for tap in tl.static_range(STATE_LEN):
        index = token - first_token + 1 + tap  # Counted from the read slot's oldest input.
        saved_pointers = saved_conv_state + (seq * KERNEL_SIZE + index) * WIDTH + channel
        old = tl.load(saved_pointers, mask & (index < STATE_LEN), 0)
        x_pointers = x + (first_token + index - STATE_LEN) * x_stride + channel
        new = tl.load(x_pointers, mask & (index >= STATE_LEN), 0)
        tl.store(slots + slot * SLOT_SIZE + tap * WIDTH + channel, old + new.to(tl.float32), mask)


@triton.jit
def linear_attention(
    q: Value, k: Value, v: Value, decay: Value, beta: Value, slots: Value, out: Value,
    query_start_loc: Value, read_slots: Value, write_slots: Value,
    q_stride: Value, k_stride: Value, v_stride: Value, decay_stride: Value, beta_stride: Value,
    NUM_K_HEADS: constexpr, NUM_V_HEADS: constexpr, K_DIM: constexpr, V_DIM: constexpr,
    DECAY_PER_CHANNEL: constexpr, SLOT_SIZE: constexpr,
    BLOCK_H: constexpr, BLOCK_K: constexpr, BLOCK_V: constexpr,
) -> None:  # fmt: skip
    """The recurrence for BLOCK_V columns of BLOCK_H heads' states, over one sequence's tokens.

    With `beta` it is the delta rule. Tiles are [heads, rows of a state, its columns].
    """
    seq = tl.program_id(0)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None, None]
    row = tl.arange(0, BLOCK_K)[None, :, None]
    column = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[None, None, :]
    head_mask = head < NUM_V_HEADS
    key_mask, value_mask = head_mask & (row < K_DIM), head_mask & (column < V_DIM)
    key_offsets = head // (NUM_V_HEADS // NUM_K_HEADS) * K_DIM + row
    value_offsets = head * V_DIM + column
    state_offsets = (head * K_DIM + row) * V_DIM + column
    read_slot = tl.load(read_slots + seq).to(tl.int64)
    state = tl.zeros((BLOCK_H, BLOCK_K, BLOCK_V), tl.float32)
    if read_slot >= 0:
        state = tl.load(slots + read_slot * SLOT_SIZE + state_offsets, key_mask & value_mask, 0)
    first_token = tl.load(query_start_loc + seq).to(tl.int64)
    for step in range(tl.load(query_start_loc + seq + 1) - tl.load(query_start_loc + seq)):
        token = first_token + step
        query = tl.load(q + token * q_stride + key_offsets, key_mask, 0)
        key = tl.load(k + token * k_stride + key_offsets, key_mask, 0)
        value = tl.load(v + token * v_stride + value_offsets, value_mask, 0)
        write_slot = tl.load(write_slots + token).to(tl.int64)
        if DECAY_PER_CHANNEL:
            state *= tl.load(decay + token * decay_stride + head * K_DIM + row, key_mask, 0)
        else:
            state *= tl.load(decay + token * decay_stride + head, head_mask, 0)
        if beta is not None:
            rate = tl.load(beta + token * beta_stride + head, head_mask, 0)
            value = rate * (value - tl.sum(state * key, 1, keep_dims=True))
        state += key * value
        result = tl.sum(state * query, 1, keep_dims=True)
        tl.store(out + token * (NUM_V_HEADS * V_DIM) + value_offsets, result, value_mask)
        if write_slot >= 0:
            tl.store(slots + write_slot * SLOT_SIZE + state_offsets, state, key_mask & value_mask)
