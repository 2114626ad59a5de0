"""Gated DeltaNet's recurrence, which follows `causal_conv1d` of recurrent.py.

Prefill also goes token by token, so that chunking changes no bit. A step may write the state slot
that it reads. So `causal_conv1d` only reads slots, and saves a copy of their convolution state, and
in `gated_delta_rule` each part of a state belongs to one program.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.rowwise import sigmoid


@triton.jit
def gated_delta_rule(
    qkv: Value, conv_input: Value, saved_conv_state: Value, gates: Value, decay: Value,
    dt_bias: Value, slots: Value, out: Value,
    query_start_loc: Value, read_slots: Value, write_slots: Value,
    input_stride: Value, gate_stride: Value, scale: Value,
    NUM_K_HEADS: constexpr, NUM_V_HEADS: constexpr, K_DIM: constexpr, V_DIM: constexpr,
    KERNEL_SIZE: constexpr, SLOT_SIZE: constexpr,
    BLOCK_K: constexpr, BLOCK_V: constexpr, BLOCK_C: constexpr,
) -> None:  # fmt: skip
    """The recurrence for BLOCK_V columns of one head's state, over one sequence's tokens.

    Where a token has a write slot, the program stores its columns there, and also BLOCK_C channels
    of the convolution state.
    """
    STATE_LEN: constexpr = KERNEL_SIZE - 1
    KEY_WIDTH: constexpr = NUM_K_HEADS * K_DIM
    WIDTH: constexpr = 2 * KEY_WIDTH + NUM_V_HEADS * V_DIM
    seq, head, v_tile = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    k, v = tl.arange(0, BLOCK_K), v_tile * BLOCK_V + tl.arange(0, BLOCK_V)
    channel = (head * tl.num_programs(2) + v_tile) * BLOCK_C + tl.arange(0, BLOCK_C)
    state_mask = (k < K_DIM)[:, None] & (v < V_DIM)[None, :]
    state_offsets = STATE_LEN * WIDTH + (head * K_DIM + k[:, None]) * V_DIM + v[None, :]
    read_slot = tl.load(read_slots + seq).to(tl.int64)
    state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32)
    if read_slot >= 0:
        state = tl.load(slots + read_slot * SLOT_SIZE + state_offsets, state_mask, 0)
    head_decay, head_dt_bias = tl.load(decay + head), tl.load(dt_bias + head)
    key_offsets = head // (NUM_V_HEADS // NUM_K_HEADS) * K_DIM + k
    first_token = tl.load(query_start_loc + seq).to(tl.int64)
    for step in range(tl.load(query_start_loc + seq + 1) - tl.load(query_start_loc + seq)):
        token = first_token + step
        row = qkv + token * WIDTH
        query = _l2_normalize(tl.load(row + key_offsets, k < K_DIM, 0))
        key = _l2_normalize(tl.load(row + KEY_WIDTH + key_offsets, k < K_DIM, 0))
        value = tl.load(row + 2 * KEY_WIDTH + head * V_DIM + v, v < V_DIM, 0)
        beta = sigmoid(tl.load(gates + token * gate_stride + head).to(tl.float32))
        dt = tl.load(gates + token * gate_stride + NUM_V_HEADS + head).to(tl.float32) + head_dt_bias
        softplus = tl.where(dt > 20, dt, tl.log(1 + tl.exp(dt)))
        state *= tl.exp(-head_decay * softplus)
        delta = (value - tl.sum(state * key[:, None], 0)) * beta
        state += key[:, None] * delta[None, :]
        result = tl.sum(state * query[:, None], 0) * scale
        out_pointers = out + (token * NUM_V_HEADS + head) * V_DIM + v
        tl.store(out_pointers, result.to(out.dtype.element_ty), v < V_DIM)
        write_slot = tl.load(write_slots + token).to(tl.int64)
        if write_slot >= 0:
            slot = slots + write_slot * SLOT_SIZE
            tl.store(slot + state_offsets, state, state_mask)
            for tap in tl.static_range(STATE_LEN):
                index = step + 1 + tap  # Counted from the oldest input that the read slot held.
                if index < STATE_LEN:
                    saved_row = saved_conv_state + (seq * KERNEL_SIZE + index) * WIDTH
                    conv_state = tl.load(saved_row + channel, channel < WIDTH)
                else:
                    input_row = conv_input + (first_token + index - STATE_LEN) * input_stride
                    conv_state = tl.load(input_row + channel, channel < WIDTH).to(tl.float32)
                tl.store(slot + tap * WIDTH + channel, conv_state, channel < WIDTH)


@triton.jit
def _l2_normalize(x: Value) -> Value:
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)
