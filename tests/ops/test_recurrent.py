"""The convolution and linear attention, against transformers, the reference and themselves."""

import pytest
import torch
from torch.testing import assert_close
from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention
from transformers.models.mamba.modeling_mamba import causal_conv1d_fn, mamba_selective_scan
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import Ops
from tests.ops.recurrences import CONVOLUTIONS, LINEAR_ATTENTIONS, Convolution, LinearAttention

RIGS = {name: (LinearAttention, *arguments) for name, arguments in LINEAR_ATTENTIONS.items()} | {
    f"convolution {spec.channels}": (Convolution, spec) for spec in CONVOLUTIONS
}


@pytest.fixture(params=RIGS)
def make_rig(request):
    rig_class, *arguments = RIGS[request.param]
    return lambda *lengths: rig_class(lengths, *arguments)


def by_head(rig: LinearAttention):
    """The inputs of the only sequence, as [1, tokens, heads, channels]."""
    num_k_heads, num_v_heads, _, _ = rig.kind
    heads = 2 * [num_k_heads] + 3 * [num_v_heads]
    inputs = rig.inputs(rig.full_chunks)
    return [x.unflatten(1, (n, -1))[None] for x, n in zip(inputs, heads, strict=True)]


def assert_both_give(expected, rig, ops: Ops, reference: Ops):
    for each in (ops, reference):
        assert_close(rig.all_at_once(each), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("spec", CONVOLUTIONS)
def test_the_convolution_agrees_with_transformers(ops: Ops, reference: Ops, spec):
    rig = Convolution([21], spec)
    expected = causal_conv1d_fn(rig.rows[0].T[None], rig.weight.T)[0].T
    assert_both_give(expected, rig, ops, reference)


@pytest.mark.parametrize("name", ["mamba2", "odd mamba2"])
def test_mamba2_agrees_with_transformers(ops: Ops, reference: Ops, name):
    rig = LinearAttention([21], *LINEAR_ATTENTIONS[name])
    q, k, v, decay, _ = by_head(rig)
    dt, rate = -decay[..., 0].log(), -torch.ones(rig.kind.num_v_heads)
    expected = mamba2_chunk_scan(v / dt[..., None], dt, rate, k, q, chunk_size=8)
    assert_both_give(expected[0].flatten(1), rig, ops, reference)


def test_mamba_agrees_with_transformers(ops: Ops, reference: Ops):
    rig = LinearAttention([21], *LINEAR_ATTENTIONS["mamba"])
    q, k, v, decay, _ = rig.rows[0].split(rig.widths, 1)
    dt, rate = torch.rand(v.shape) + 0.01, -torch.rand(rig.kind.num_v_heads, rig.kind.head_k_dim)
    decay[:] = (dt[..., None] * rate).exp().flatten(1)
    expected = mamba_selective_scan((v / dt).T[None], dt.T[None], rate, k.T[None], q.T[None])
    assert_both_give(expected[0].T, rig, ops, reference)


def test_the_delta_rule_agrees_with_transformers(ops: Ops, reference: Ops):
    rig = LinearAttention([21], *LINEAR_ATTENTIONS["delta rule"])
    q, k, v, decay, beta = by_head(rig)
    q = q * rig.kind.head_k_dim**0.5  # transformers scales the queries itself.
    expected, _ = torch_recurrent_gated_delta_rule(q, k, v, decay[..., 0].log(), beta[..., 0])
    assert_both_give(expected[0].flatten(1), rig, ops, reference)


def test_kimi_delta_attention_agrees_with_transformers(ops: Ops, reference: Ops):
    rig = LinearAttention([21], *LINEAR_ATTENTIONS["kimi"])
    q, k, v, decay, beta = by_head(rig)
    q = q * rig.kind.head_k_dim**0.5
    expected, _ = recurrent_kimi_delta_attention(q, k, v, decay.log(), beta[..., 0], None, False)
    assert_both_give(expected[0].flatten(1), rig, ops, reference)


def test_two_steps_agree_with_the_reference(ops: Ops, reference: Ops, make_rig):
    rig = make_rig(6, 20, 9)

    def two_steps(each: Ops):
        slots = rig.slots(each)
        first = rig.run(each, slots, [(0, 0, 1), (1, 0, 15)], [-1, -1], {0: 3, 11: 0, 15: 1})
        chunks = [(1, 11, 20), (2, 0, 9), (0, 1, 6)]
        return first, rig.run(each, slots, chunks, [0, -1, 3], {8: 0})

    assert_close(two_steps(ops), two_steps(reference), rtol=1e-5, atol=1e-5)


def test_resuming_from_any_slot_changes_no_bit(isa, make_rig):
    rig = make_rig(40)
    whole = rig.all_at_once(CpuOps(isa, 1))
    ops = CpuOps(isa, 3)
    slots = rig.slots(ops)
    blocks = ops.cache_blocks(slots)
    blocks.view(torch.float32).fill_(torch.nan)

    rig.run(ops, slots, [(0, 0, 30)], [-1], {0: 0, 15: 1, 29: 2})
    blocks[3] = blocks[2]
    blocks[2] = 0

    chunks = [(0, 1, 9), (0, 16, 17), (0, 30, 40)]
    expected = torch.cat([whole[start:stop] for _, start, stop in chunks])
    assert torch.equal(rig.run(ops, slots, chunks, [0, 1, 3], {8: 1}), expected)
    resumed = rig.run(ops, slots, [(0, 17, 40), (0, 1, 2)], [1, 0], {})
    assert torch.equal(resumed, whole[[*range(17, 40), 1]])


def test_a_captured_step_replays_on_new_inputs_and_slots(ops: Ops, make_rig):
    rig = make_rig(5)
    whole = rig.all_at_once(ops)
    slots, row = rig.slots(ops), rig.rows[0][:1].clone()
    batch = rig.step_batch([(0, 0, 1)], [-1], {0: 0})
    read_slots, write_slots = batch.state_slots
    _, replay = ops.capture(lambda: rig.call(ops, row.split(rig.widths, 1), slots, batch))

    for position in range(1, 5):
        row[0] = rig.rows[0][position]
        read_slots[0], write_slots[0] = write_slots[0], position // 2
        assert torch.equal(replay()[0], whole[position])


def test_a_mistaken_shape_is_an_exception_and_not_a_crash(make_rig):
    ops, rig = CpuOps("portable", 1), make_rig(5)
    batch = rig.step_batch(rig.full_chunks, [-1], {})
    first, *others = rig.inputs(rig.full_chunks)
    with pytest.raises(ValueError, match="do not fit the state"):
        rig.call(ops, [first[1:], *others], rig.slots(ops), batch)
