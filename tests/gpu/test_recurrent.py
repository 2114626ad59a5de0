"""The GPU's causal convolution and linear attention, against the reference."""

import pytest
import torch

from stoker.ops.interface import ConvSpec, LinearAttentionSpec, StateSlots
from tests.ops.paging import Paging

# A spec, whether each key channel has its own decay, and whether there is a beta.
MIXERS = {
    "mamba2": (LinearAttentionSpec(1, 2, 128, 32), False, False),
    "delta": (LinearAttentionSpec(2, 2, 128, 16), False, True),
    "kimi": (LinearAttentionSpec(1, 2, 32, 32), True, True),
    "mamba1": (LinearAttentionSpec(1, 70, 16, 1), True, False),
    "odd": (LinearAttentionSpec(3, 6, 5, 19), False, True),
    "scalar": (LinearAttentionSpec(1, 1, 1, 1), False, False),
}


def check_slots(ops, reference, case, compute):
    """Check a sequence of 7 tokens, and then chunks of it that read and write slots in place.

    `compute(ops, inputs, cache, batch)` runs the operation.
    """

    def step(ops, cache, chunks, sources, targets):
        batch = case.batch(chunks)
        slots = [targets.get(row, -1) for row in range(len(batch.input_ids))]
        batch.state_slots = StateSlots(torch.tensor(sources).int(), torch.tensor(slots).int())
        return compute(ops, case.inputs(chunks), cache, batch)

    cache, truth = (o.allocate_cache(case.kind, 0, 3, 16, "float32") for o in (ops, reference))
    whole, expected = (
        step(o, c, case.full_chunks, [-1], {0: 0, 3: 1})
        for o, c in ((ops, cache), (reference, truth))
    )
    torch.testing.assert_close(whole, expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(cache.data[:2].cpu(), truth.data[:2], rtol=1e-5, atol=1e-5)

    again = step(ops, cache, [(0, 1, 2), (0, 4, 6)], [0, 1], {0: 0, 1: 1, 2: 2})
    assert torch.equal(again, whole[[1, 4, 5]])
    before = cache.blocks.clone()
    again = step(ops, cache, [(0, 6, 7), (0, 2, 3), (0, 5, 6), (0, 0, 1)], [2, 0, 1, -1], {})
    assert torch.equal(again, whole[[6, 2, 5, 0]])
    assert torch.equal(cache.blocks, before)


@pytest.mark.parametrize("spec", [ConvSpec(37, 4), ConvSpec(1100, 2), ConvSpec(8, 9)], ids=str)
def test_a_convolution_goes_on_from_any_slot_with_the_same_bits(ops, reference, cast, spec):
    weight = torch.randn(spec.kernel_size, spec.channels)
    case = Paging([7], spec, [spec.channels, 3])

    def compute(ops, inputs, cache, batch):
        return ops.causal_conv1d(cast(inputs[0]), weight, cache, batch)

    check_slots(ops, reference, case, compute)


@pytest.mark.parametrize("mixer", MIXERS)
def test_linear_attention_goes_on_from_any_slot_with_the_same_bits(ops, reference, mixer):
    spec, per_channel, has_beta = MIXERS[mixer]
    heads, key_width = spec.num_v_heads, spec.num_k_heads * spec.head_k_dim
    decay_width = heads * spec.head_k_dim if per_channel else heads
    case = Paging([7], spec, [key_width, key_width, heads * spec.head_v_dim, decay_width, heads])
    _, k, _, decay, beta = case.rows[0].split(case.widths, 1)
    k /= spec.head_k_dim**0.5
    decay.sigmoid_()
    beta.sigmoid_()

    def compute(ops, inputs, cache, batch):
        return ops.linear_attention(*inputs[:4], inputs[4] if has_beta else None, cache, batch)

    check_slots(ops, reference, case, compute)
