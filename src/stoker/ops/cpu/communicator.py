"""The CPU back end's communicators: shared memory on one machine, and gloo across several."""

import mmap
import os
from collections.abc import Callable

from torch import Tensor

from stoker import system
from stoker.intmath import ceil_div
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, float_ptr, matrix_view, require
from stoker.ops.distributed import GlooCommunicator
from stoker.ops.interface.communicator import Communicator, CommunicatorOps, GroupRendezvous


class _ShmCommunicator(Communicator):
    """Collectives through shared memory. They are native calls, so they can be captured."""

    capturable = True

    def __init__(
        self,
        meeting: GroupRendezvous,
        shm_fd: int,
        heartbeat: Heartbeat,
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
            self.rank_in_group,
            not meeting.shares_cores,
            heartbeat.waiting_address,
        )

    def all_reduce(self, x: Tensor, collective_id: object) -> Tensor:
        out = self._new_buffer(*x.shape)
        self._dispatcher.all_reduce(
            self._native, self._index_of(collective_id), float_ptr(x), x.numel(), float_ptr(out)
        )
        return out

    def all_gather(self, x: Tensor, width: int, collective_id: object) -> Tensor:
        shard_width = ceil_div(width, len(self.ranks))
        own_width = min(shard_width, width - self.rank_in_group * shard_width)
        require(x.shape[1] == own_width, "a shard of the wrong width for this rank")
        out = self._new_buffer(len(x), width)
        self._dispatcher.all_gather(
            self._native, self._index_of(collective_id), matrix_view(x), matrix_view(out)
        )
        return out


class CpuCommunicators(CpuBase, CommunicatorOps):
    """Creates the communicator that suits where the ranks are."""

    def create_communicator(self, rendezvous: GroupRendezvous) -> Communicator:
        if rendezvous.shm_fd is None:
            return GlooCommunicator(rendezvous, self._heartbeat)
        return _ShmCommunicator(
            rendezvous, rendezvous.shm_fd, self._heartbeat, self._dispatcher, self._buffers.new
        )
