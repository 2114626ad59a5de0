"""Ranks on one machine meet in shared memory, as part of a recorded step."""

import mmap
import os
from collections.abc import Callable

from torch import Tensor

from stoker import system
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, floats, require, view
from stoker.ops.distributed import TorchGroup
from stoker.ops.interface.groups import Group, GroupOps, Meeting
from stoker.pulse import Pulse


class _SharedGroup(Group):
    recordable = True

    def __init__(
        self,
        meeting: Meeting,
        file: int,
        pulse: Pulse,
        device: _kernels.Device,
        new: Callable[[int, int], Tensor],
    ) -> None:
        super().__init__(meeting)
        self._device, self._new, size = device, new, len(self.ranks)
        os.ftruncate(file, _kernels.Group.bytes(size))
        self._memory = mmap.mmap(file, 0)
        self._native = _kernels.Group(
            *(system.address_of(self._memory), self.ranks.start, size, self.member),
            *(not meeting.crowded, pulse.waiting_address),
        )

    def sum(self, x: Tensor, site: object) -> Tensor:
        out = self._new(*x.shape)
        self._device.sum(self._native, self._number(site), floats(x), x.numel(), floats(out))
        return out

    def gather(self, x: Tensor, width: int, site: object) -> Tensor:
        each, out = -(-width // len(self.ranks)), self._new(len(x), width)
        require(x.shape[1] == min(each, width - self.member * each), "another rank's columns")
        self._device.gather(self._native, self._number(site), view(x), view(out))
        return out


class CpuGroups(CpuBase, GroupOps):
    def group(self, meeting: Meeting) -> Group:
        if meeting.memory is None:
            return TorchGroup(meeting, self._pulse)
        return _SharedGroup(meeting, meeting.memory, self._pulse, self._device, self._buffers.new)
