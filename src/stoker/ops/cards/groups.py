"""Groups whose collectives are queued on the device with the step: NCCL's and HCCL's."""

import socket
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, Store, TCPStore

from stoker.ops.interface.card import NO_DEADLINE, Card
from stoker.ops.interface.groups import Group, Meeting


class CardGroup(Group):
    """Unless it is `ordered`, the library's sums may round differently at different sizes."""

    def __init__(self, meeting: Meeting, card: Card, *, ordered: bool) -> None:
        super().__init__(meeting)
        self.recordable, self._ordered = card.captures, ordered and len(self.ranks) > 2
        store = self._store(meeting)
        self._backend = card.collectives(store, self.member, self.ranks, meeting.address)
        # They connect at their first collective, which must not be a captured one.
        card.download(self._every(torch.zeros(1, 1, device=card.device))).wait()

    def sum(self, x: Tensor, site: object) -> Tensor:
        if self._ordered:
            return reduce(Tensor.add, self._every(x).unbind())
        x = x.contiguous()
        _in_turn(self._backend.allreduce, [x], AllreduceOptions())
        return x

    def gather(self, x: Tensor, width: int, site: object) -> Tensor:
        lacking = -(-width // len(self.ranks)) - x.shape[1]
        parts = self._every(torch.nn.functional.pad(x, (0, lacking)) if lacking else x)
        return parts.transpose(0, 1).flatten(1)[:, :width].contiguous()

    def _every(self, x: Tensor) -> Tensor:
        parts = x.new_empty(len(self.ranks) * len(x), x.shape[1])
        _in_turn(self._backend._allgather_base, parts, x.contiguous(), AllgatherOptions())
        return parts.view(-1, *x.shape)

    def _store(self, meeting: Meeting) -> Store:
        """These libraries use theirs from threads of their own, so it cannot be one in Python."""
        key = f"{self.ranks} store"
        if self.member:
            host, port = meeting.hear(key).decode().split()
            return TCPStore(host, int(port), timeout=NO_DEADLINE)
        family = socket.AF_INET6 if ":" in meeting.address else socket.AF_INET
        listener = socket.create_server((meeting.address, 0), family=family)  # Torch's is on all.
        number = listener.getsockname()[1]
        meeting.announce(key, f"{meeting.address} {number}".encode())
        return TCPStore(
            meeting.address,
            number,
            is_master=True,
            timeout=NO_DEADLINE,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


def _in_turn(collective: Any, *arguments: Any) -> None:
    """On the step's own stream. The last argument is the options."""
    arguments[-1].asyncOp = False
    if work := collective(*arguments):
        work.wait()
