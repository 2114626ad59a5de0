"""Communicators on torch.distributed."""

from stoker.ops.cards.groups import CardGroup
from stoker.ops.distributed import TorchGroup
from stoker.ops.interface.groups import Group, GroupOps, Meeting
from stoker.ops.reference.base import OPENING_SECONDS, ReferenceBase


class ReferenceGroups(ReferenceBase, GroupOps):
    """Creates a gloo communicator on the CPU, and the device's own on an accelerator."""

    def group(self, meeting: Meeting) -> Group:
        if self.card.is_host:
            return TorchGroup(meeting, self._heartbeat)
        with self._heartbeat.vouching(OPENING_SECONDS):
            return CardGroup(meeting, self.card, ordered=self.invariant)
