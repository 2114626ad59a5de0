"""The CPU back end's communicators: shared memory on one machine, and gloo across several."""

import mmap
import os
from collections.abc import Callable

from torch import Tensor

from stoker import system
from stoker.intmath import ceil_div
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, float_ptr, matrix_view, require
from stoker.ops.distributed import TorchGroup
from stoker.ops.interface.groups import Group, GroupOps, Meeting
from stoker.pulse import Pulse


class _ShmCommunicator(Group):
    """Collectives through shared memory. They are native calls, so they can be captured."""

    recordable = True

    def __init__(
        self,
        meeting: Meeting,
        shm_fd: int,
        heartbeat: Pulse,
        dispatcher: _kernels.Dispatcher,
        new_buffer: Callable[[int, int], Tensor],
    ) -> None:
        super().__init__(meeting)
        self._dispatcher = dispatcher
        self._new_buffer = new_buffer
        size = len(self.ranks)
        os.ftruncate(shm_fd, _kernels.ShmCommunicator.bytes(size))
        self._memory = mmap.mmap(shm_fd, 0)
        self._native = _kernels.ShmCommunicator(
            system.address_of(self._memory),
            self.ranks.start,
            size,
            self.member,
            not meeting.crowded,
            heartbeat.waiting_address,
        )

    def sum(self, x: Tensor, site: object) -> Tensor:
        out = self._new_buffer(*x.shape)
        self._dispatcher.all_reduce(
            self._native, self._index_of(site), float_ptr(x), x.numel(), float_ptr(out)
        )
        return out

    def gather(self, x: Tensor, width: int, site: object) -> Tensor:
        shard_width = ceil_div(width, len(self.ranks))
        own_width = min(shard_width, width - self.member * shard_width)
        require(x.shape[1] == own_width, "a shard of the wrong width for this rank")
        out = self._new_buffer(len(x), width)
        self._dispatcher.all_gather(
            self._native, self._index_of(site), matrix_view(x), matrix_view(out)
        )
        return out


class CpuGroups(CpuBase, GroupOps):
    """Creates the communicator that suits where the ranks are."""

    def group(self, meeting: Meeting) -> Group:
        if meeting.memory is None:
            return TorchGroup(meeting, self._heartbeat)
        return _ShmCommunicator(
            meeting, meeting.memory, self._heartbeat, self._dispatcher, self._buffers.new
        )
