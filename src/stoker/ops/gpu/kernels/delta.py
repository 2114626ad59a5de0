"""The gated delta rule, token by token in prefill too, so that chunking changes no bit.

A step may write the slot that it reads. So `convolve` only reads, and sets the old inputs aside,
and in `recur` each part of a state has one program.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.rowwise import sigmoid


@triton.jit(do_not_specialize=["rows"])
def convolve(
    inputs: Value, filters: Value, slots: Value, mixed: Value, past: Value,
    owners: Value, starts: Value, sources: Value, rows: Value, stride: Value,
    TAPS: constexpr, SLOT: constexpr, WIDTH: constexpr, TALL: constexpr, WIDE: constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL)[:, None]
    channel = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    live = (row < rows) & (channel < WIDTH)
    sequence = tl.load(owners + row, row < rows, 0).to(tl.int64)
    first, source = tl.load(starts + sequence), tl.load(sources + sequence).to(tl.int64)
    total = tl.zeros((TALL, WIDE), tl.float32)
    for tap in tl.static_range(TAPS):
        at = row - first + tap  # Counted from the oldest input that the slot holds.
        old = tl.load(
            slots + source * SLOT + at * WIDTH + channel, live & (at < TAPS - 1) & (source >= 0), 0
        )
        new = tl.load(
            inputs + (row + tap - (TAPS - 1)) * stride + channel, live & (at >= TAPS - 1), 0
        )
        weight = tl.load(filters + tap * WIDTH + channel, channel < WIDTH, 0)
        total += (old + new.to(tl.float32)) * weight
        if tap < TAPS - 1:
            tl.store(past + (sequence * TAPS + tap) * WIDTH + channel, old, live & (row == first))
    tl.store(mixed + row * WIDTH + channel, total * sigmoid(total), live)


@triton.jit
def recur(
    mixed: Value, inputs: Value, past: Value, rates: Value, speeds: Value, step_bias: Value,
    slots: Value, out: Value, starts: Value, sources: Value, targets: Value,
    input_stride: Value, rate_stride: Value, scale: Value,
    KEY_HEADS: constexpr, HEADS: constexpr, KEY: constexpr, VALUE: constexpr, TAPS: constexpr,
    SLOT: constexpr, BK: constexpr, BV: constexpr, SHARE: constexpr,
) -> None:  # fmt: skip
    """A program has BV columns of one head's state, and SHARE channels of the last inputs."""
    WIDTH: constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    sequence, head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    k, v = tl.arange(0, BK), part * BV + tl.arange(0, BV)
    channel = (head * tl.num_programs(2) + part) * SHARE + tl.arange(0, SHARE)
    inside = (k < KEY)[:, None] & (v < VALUE)[None, :]
    cells = (TAPS - 1) * WIDTH + (head * KEY + k[:, None]) * VALUE + v[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    state = tl.zeros((BK, BV), tl.float32)
    if source >= 0:
        state = tl.load(slots + source * SLOT + cells, inside, 0)
    speed, bias = tl.load(speeds + head), tl.load(step_bias + head)
    own = head // (HEADS // KEY_HEADS) * KEY + k
    first = tl.load(starts + sequence).to(tl.int64)
    for done in range(tl.load(starts + sequence + 1) - tl.load(starts + sequence)):
        row = first + done
        query = _unit(tl.load(mixed + row * WIDTH + own, k < KEY, 0))
        key = _unit(tl.load(mixed + row * WIDTH + KEY_HEADS * KEY + own, k < KEY, 0))
        value = tl.load(mixed + row * WIDTH + 2 * KEY_HEADS * KEY + head * VALUE + v, v < VALUE, 0)
        strength = sigmoid(tl.load(rates + row * rate_stride + head).to(tl.float32))
        step = tl.load(rates + row * rate_stride + HEADS + head).to(tl.float32) + bias
        state *= tl.exp(-speed * tl.where(step > 20, step, tl.log(1 + tl.exp(step))))
        change = (value - tl.sum(state * key[:, None], 0)) * strength
        state += key[:, None] * change[None, :]
        result = tl.sum(state * query[:, None], 0) * scale
        tl.store(out + (row * HEADS + head) * VALUE + v, result.to(out.dtype.element_ty), v < VALUE)
        target = tl.load(targets + row).to(tl.int64)
        if target >= 0:
            tl.store(slots + target * SLOT + cells, state, inside)
            for tap in tl.static_range(TAPS - 1):
                at, live = done + 1 + tap, channel < WIDTH
                if at < TAPS - 1:
                    kept = tl.load(past + (sequence * TAPS + at) * WIDTH + channel, live)
                else:
                    new = inputs + (first + at - (TAPS - 1)) * input_stride + channel
                    kept = tl.load(new, live).to(tl.float32)
                tl.store(slots + target * SLOT + tap * WIDTH + channel, kept, live)


@triton.jit
def _unit(x: Value) -> Value:
    return x * tl.rsqrt(tl.sum(x * x, 0) + 1e-6)
