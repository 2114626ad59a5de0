"""All-reduce and all-gather over NCCL or HCCL, queued on the step's own stream."""

import socket
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions, AllreduceOptions, Store, TCPStore

from stoker.intmath import ceil_div
from stoker.ops.interface.communicator import Communicator, GroupRendezvous
from stoker.ops.interface.device import COLLECTIVE_TIMEOUT, Device


class DeviceCommunicator(Communicator):
    """Collectives among the ranks of one group of accelerators.

    The library's all-reduce may add ranks in an order that depends on the tensor's size. With
    `ordered`, it is replaced by an all-gather and a sum in rank order, which is batch-invariant.
    """

    def __init__(self, rendezvous: GroupRendezvous, device: Device, *, ordered: bool) -> None:
        super().__init__(rendezvous)
        self.capturable = device.supports_graphs
        self._ordered = ordered and len(self.ranks) > 2  # Two terms have only one sum.
        store = self._connect_store(rendezvous)
        self._backend = device.create_process_group(
            store, self.rank_in_group, self.ranks, rendezvous.address
        )
        # The ranks connect at their first collective, which must not be in a CUDA graph.
        device.download(self._gather_stacked(torch.zeros(1, 1, device=device.torch_device))).wait()

    def all_reduce(self, x: Tensor, collective_id: object) -> Tensor:
        if self._ordered:
            return reduce(Tensor.add, self._gather_stacked(x).unbind())
        x = x.contiguous()
        _run_on_current_stream(self._backend.allreduce, [x], AllreduceOptions())
        return x

    def all_gather(self, x: Tensor, width: int, collective_id: object) -> Tensor:
        padding = ceil_div(width, len(self.ranks)) - x.shape[1]
        parts = self._gather_stacked(torch.nn.functional.pad(x, (0, padding)) if padding else x)
        return parts.transpose(0, 1).flatten(1)[:, :width].contiguous()

    def _gather_stacked(self, x: Tensor) -> Tensor:
        """Every rank's `x`, as [ranks, *x.shape]."""
        parts = x.new_empty(len(self.ranks) * len(x), x.shape[1])
        _run_on_current_stream(
            self._backend._allgather_base, parts, x.contiguous(), AllgatherOptions()
        )
        return parts.view(-1, *x.shape)

    def _connect_store(self, rendezvous: GroupRendezvous) -> Store:
        """A TCPStore for the rendezvous: NCCL calls it from native threads, so not a Python one."""
        key = f"{self.ranks} store"
        if self.rank_in_group:
            host, port = rendezvous.store_get(key).decode().split()
            return TCPStore(host, int(port), timeout=COLLECTIVE_TIMEOUT)
        family = socket.AF_INET6 if ":" in rendezvous.address else socket.AF_INET
        # Torch's own listener would accept connections on every interface.
        listener = socket.create_server((rendezvous.address, 0), family=family)
        own_port = listener.getsockname()[1]
        rendezvous.store_set(key, f"{rendezvous.address} {own_port}".encode())
        return TCPStore(
            rendezvous.address,
            own_port,
            is_master=True,
            timeout=COLLECTIVE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


def _run_on_current_stream(collective: Any, *arguments: Any) -> None:
    """Queues a collective on the current stream. The last argument is its options."""
    arguments[-1].asyncOp = False
    if work := collective(*arguments):
        work.wait()
