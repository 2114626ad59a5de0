"""Inputs of the convolution and of linear attention, which the tests of every back end share."""

import torch

from stoker.ops.interface import ConvSpec, LinearAttentionSpec, Ops, StateSlots
from tests.ops.paging import Paging


class Recurrence(Paging):
    """Some sequences' inputs to an operation over state slots, which a subclass calls."""

    def slots(self, ops: Ops):
        return ops.allocate_cache(self.kind, 0, 4, 16, "bfloat16")

    def step_batch(self, chunks, read_slots, write_slots):
        """`write_slots` maps rows to the slots that receive their states."""
        batch = self.batch(chunks)
        rows = [write_slots.get(row, -1) for row in range(len(batch.input_ids))]
        batch.state_slots = StateSlots(torch.tensor(read_slots).int(), torch.tensor(rows).int())
        return batch

    def run(self, ops: Ops, slots, chunks, read_slots, write_slots):
        batch = self.step_batch(chunks, read_slots, write_slots)
        return self.call(ops, self.inputs(chunks), slots, batch).clone()

    def all_at_once(self, ops: Ops):
        return self.run(ops, self.slots(ops), self.full_chunks, [-1] * len(self.rows), {})


class Convolution(Recurrence):
    """Inputs to `causal_conv1d`, and its weight."""

    def __init__(self, lengths, spec: ConvSpec):
        super().__init__(lengths, spec, [spec.channels])
        self.weight = torch.randn(spec.kernel_size, spec.channels)

    def call(self, ops: Ops, inputs, slots, batch):
        return ops.causal_conv1d(*inputs, self.weight, slots, batch)


class LinearAttention(Recurrence):
    """Inputs to `linear_attention`. Keys have a length of about 1, so that the state is stable."""

    def __init__(self, lengths, spec: LinearAttentionSpec, decay_per_channel, delta_rule):
        k_width, heads = spec.num_k_heads * spec.head_k_dim, spec.num_v_heads
        decay_width = heads * spec.head_k_dim if decay_per_channel else heads
        super().__init__(
            lengths, spec, [k_width, k_width, heads * spec.head_v_dim, decay_width, heads]
        )
        self.delta_rule = delta_rule
        for rows in self.rows:
            q, k, _, decay, beta = rows.split(self.widths, 1)
            q *= spec.head_k_dim**-0.5
            k *= spec.head_k_dim**-0.5
            decay.add_(2).sigmoid_()
            beta.sigmoid_()

    def call(self, ops: Ops, inputs, slots, batch):
        q, k, v, decay, beta = inputs
        return ops.linear_attention(q, k, v, decay, beta if self.delta_rule else None, slots, batch)


# The arguments of `LinearAttention` after its lengths.
LINEAR_ATTENTIONS = {
    "mamba2": (LinearAttentionSpec(2, 6, 128, 64), False, False),
    "delta rule": (LinearAttentionSpec(1, 2, 128, 128), False, True),
    "kimi": (LinearAttentionSpec(2, 2, 128, 128), True, True),
    "mamba": (LinearAttentionSpec(1, 601, 16, 1), True, False),
    "odd mamba2": (LinearAttentionSpec(3, 6, 5, 3), False, False),
    "odd kimi": (LinearAttentionSpec(1, 7, 37, 19), True, True),
    "scalars": (LinearAttentionSpec(1, 1, 1, 1), False, True),
}
CONVOLUTIONS = [ConvSpec(1100, 4), ConvSpec(5, 2), ConvSpec(33, 9)]
