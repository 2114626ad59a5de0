"""Groups that need nothing of a device but torch.distributed."""

from stoker.ops.cards.groups import CardGroup
from stoker.ops.distributed import TorchGroup
from stoker.ops.interface.groups import Group, GroupOps, Meeting
from stoker.ops.reference.base import OPENING_SECONDS, ReferenceBase


class ReferenceGroups(ReferenceBase, GroupOps):
    def group(self, meeting: Meeting) -> Group:
        if self.card.is_host:
            return TorchGroup(meeting, self._pulse)
        with self._pulse.vouching(OPENING_SECONDS):
            return CardGroup(meeting, self.card, ordered=self.invariant)
