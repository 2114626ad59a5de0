import pytest
import torch

from stoker.ops.cpu import CpuOps
from stoker.ops.interface import DeltaState, DeltaWeights, StateTable
from tests.ops.paging import Paging

KINDS = [DeltaState(2, 4, 128, 128, 4), DeltaState(3, 3, 10, 37, 2), DeltaState(1, 2, 8, 4, 1)]


class Rig(Paging):
    def __init__(self, lengths, kind):
        super().__init__(lengths, kind, [kind.channels, 2 * kind.value_heads])
        rates = torch.rand(2, kind.value_heads)
        self.weights = DeltaWeights(torch.randn(kind.taps, kind.channels), *rates)

    def slots(self, ops):
        return ops.cache(self.kind, 0, 4, 16, "bfloat16")

    def run(self, ops, slots, spans, sources, targets):
        """`targets` maps rows to slots."""
        batch = self.batch(spans)
        rows = [targets.get(row, -1) for row in range(len(batch.ids))]
        batch.states = StateTable(torch.tensor(sources).int(), torch.tensor(rows).int())
        return ops.delta_rule(*self.inputs(spans), self.weights, slots, batch).clone()


@pytest.mark.parametrize("kind", KINDS)
def test_the_delta_rule_agrees_with_the_reference(ops, reference, kind):
    rig = Rig([1, 70], kind)
    ours, theirs = (rig.run(o, rig.slots(o), rig.whole, [-1, -1], {}) for o in (ops, reference))
    assert (ours - theirs).abs().max() < 1e-5


@pytest.mark.parametrize("kind", KINDS)
def test_going_on_from_any_slot_changes_no_bit(isa, kind):
    rig, one, ops = Rig([40], kind), CpuOps(isa, 1), CpuOps(isa, 3)
    whole, slots = rig.run(one, rig.slots(one), rig.whole, [-1], {}), rig.slots(ops)

    rig.run(ops, slots, [(0, 0, 30)], [-1], {0: 0, 15: 1, 29: 2})

    spans = [(0, 1, 9), (0, 16, 17), (0, 30, 40)]
    expected = torch.cat([whole[start:stop] for _, start, stop in spans])
    assert torch.equal(rig.run(ops, slots, spans, [0, 1, 2], {8: 1}), expected)
    assert torch.equal(
        rig.run(ops, slots, [(0, 17, 40), (0, 1, 2)], [1, 0], {}), whole[[*range(17, 40), 1]]
    )
