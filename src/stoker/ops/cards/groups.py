"""All-reduce and all-gather over NCCL or HCCL, queued on the step's own stream."""

import socket
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, Store, TCPStore

from stoker.intmath import ceil_div
from stoker.ops.interface.card import NO_DEADLINE, Card
from stoker.ops.interface.groups import Group, Meeting


class CardGroup(Group):
    """Collectives among the ranks of one group of accelerators.

    The library's all-reduce may add ranks in an order that depends on the tensor's size. With
    `ordered`, it is replaced by an all-gather and a sum in rank order, which is batch-invariant.
    """

    def __init__(self, meeting: Meeting, card: Card, *, ordered: bool) -> None:
        super().__init__(meeting)
        self.recordable = card.captures
        self._ordered = ordered and len(self.ranks) > 2  # Two terms have only one sum.
        store = self._connect_store(meeting)
        self._backend = card.collectives(store, self.member, self.ranks, meeting.address)
        # The ranks connect at their first collective, which must not be in a CUDA graph.
        card.download(self._gather_stacked(torch.zeros(1, 1, device=card.device))).wait()

    def sum(self, x: Tensor, site: object) -> Tensor:
        if self._ordered:
            return reduce(Tensor.add, self._gather_stacked(x).unbind())
        x = x.contiguous()
        _in_turn(self._backend.allreduce, [x], AllreduceOptions())
        return x

    def gather(self, x: Tensor, width: int, site: object) -> Tensor:
        padding = ceil_div(width, len(self.ranks)) - x.shape[1]
        parts = self._gather_stacked(torch.nn.functional.pad(x, (0, padding)) if padding else x)
        return parts.transpose(0, 1).flatten(1)[:, :width].contiguous()

    def _gather_stacked(self, x: Tensor) -> Tensor:
        """Every rank's `x`, as [ranks, *x.shape]."""
        parts = x.new_empty(len(self.ranks) * len(x), x.shape[1])
        _in_turn(self._backend._allgather_base, parts, x.contiguous(), AllgatherOptions())
        return parts.view(-1, *x.shape)

    def _connect_store(self, meeting: Meeting) -> Store:
        """A TCPStore for the rendezvous: NCCL calls it from native threads, so not a Python one."""
        key = f"{self.ranks} store"
        if self.member:
            host, port = meeting.hear(key).decode().split()
            return TCPStore(host, int(port), timeout=NO_DEADLINE)
        family = socket.AF_INET6 if ":" in meeting.address else socket.AF_INET
        # Torch's own listener would accept connections on every interface.
        listener = socket.create_server((meeting.address, 0), family=family)
        own_port = listener.getsockname()[1]
        meeting.announce(key, f"{meeting.address} {own_port}".encode())
        return TCPStore(
            meeting.address,
            own_port,
            is_master=True,
            timeout=NO_DEADLINE,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


def _in_turn(collective: Any, *arguments: Any) -> None:
    """Queues a collective on the current stream. The last argument is its options."""
    arguments[-1].asyncOp = False
    if work := collective(*arguments):
        work.wait()
