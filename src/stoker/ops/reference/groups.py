"""Groups that need nothing of a device but torch.distributed."""

from stoker.ops.distributed import TorchGroup
from stoker.ops.interface.groups import Group, GroupOps, Meeting
from stoker.ops.reference.base import ReferenceBase


class ReferenceGroups(ReferenceBase, GroupOps):
    def group(self, meeting: Meeting) -> Group:
        return TorchGroup(meeting, self._pulse)
