"""Communicators on torch.distributed."""

from stoker.ops.devices.communicator import DeviceCommunicator
from stoker.ops.distributed import GlooCommunicator
from stoker.ops.interface.communicator import Communicator, CommunicatorOps, GroupRendezvous
from stoker.ops.reference.base import INIT_TIMEOUT_SECONDS, ReferenceBase


class ReferenceCommunicators(ReferenceBase, CommunicatorOps):
    """Creates a gloo communicator on the CPU, and the device's own on an accelerator."""

    def create_communicator(self, rendezvous: GroupRendezvous) -> Communicator:
        if self.device.is_host:
            return GlooCommunicator(rendezvous, self._heartbeat)
        with self._heartbeat.keep_alive(INIT_TIMEOUT_SECONDS):
            return DeviceCommunicator(rendezvous, self.device, ordered=self.batch_invariant)
