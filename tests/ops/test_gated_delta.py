"""The CPU's gated delta rule, against the reference and against itself."""

import pytest
import torch

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import GatedDeltaWeights, Ops, RecurrentSpec
from tests.ops.recurrences import Recurrence

SPECS = [
    RecurrentSpec(2, 4, 128, 128, 4),
    RecurrentSpec(3, 3, 10, 37, 2),
    RecurrentSpec(1, 2, 8, 4, 1),
]


class Rig(Recurrence):
    """Some sequences' inputs to a gated delta net, and its weights."""

    def __init__(self, lengths, spec: RecurrentSpec):
        super().__init__(lengths, spec, [spec.conv_dim, 2 * spec.num_v_heads])
        decay_and_dt_bias = torch.rand(2, spec.num_v_heads)
        self.weights = GatedDeltaWeights(
            torch.randn(spec.conv_kernel_size, spec.conv_dim), *decay_and_dt_bias
        )

    def call(self, ops: Ops, inputs, slots, batch):
        return ops.gated_delta_rule(*inputs, self.weights, slots, batch)


@pytest.mark.parametrize("spec", SPECS)
def test_the_delta_rule_agrees_with_the_reference(ops: Ops, reference: Ops, spec):
    rig = Rig([1, 70], spec)
    ours, theirs = (
        rig.run(o, rig.slots(o), rig.full_chunks, [-1, -1], {}) for o in (ops, reference)
    )
    assert (ours - theirs).abs().max() < 1e-5


@pytest.mark.parametrize("spec", SPECS)
def test_resuming_from_any_slot_changes_no_bit(isa, spec):
    rig = Rig([40], spec)
    one, ops = CpuOps(isa, 1), CpuOps(isa, 3)
    whole = rig.run(one, rig.slots(one), rig.full_chunks, [-1], {})
    slots = rig.slots(ops)

    rig.run(ops, slots, [(0, 0, 30)], [-1], {0: 0, 15: 1, 29: 2})

    chunks = [(0, 1, 9), (0, 16, 17), (0, 30, 40)]
    expected = torch.cat([whole[start:stop] for _, start, stop in chunks])
    assert torch.equal(rig.run(ops, slots, chunks, [0, 1, 2], {8: 1}), expected)
    assert torch.equal(
        rig.run(ops, slots, [(0, 17, 40), (0, 1, 2)], [1, 0], {}), whole[[*range(17, 40), 1]]
    )
