"""CPU collectives over gloo, for ranks that share no memory."""

import hmac
import secrets
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from functools import reduce
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from stoker.intmath import ceil_div, round_up
from stoker.ipc.channel import ChannelClosed
from stoker.ipc.heartbeat import IDLE_TICK_SECONDS, Heartbeat
from stoker.ops.interface.communicator import Communicator, GroupRendezvous
from stoker.ops.interface.device import Device

# From this many floats on, reduce-scatter and all-gather beat sending everything to every rank.
REDUCE_SCATTER_FLOATS = 1 << 15


class _SupervisorStore(Store):
    """A torch.distributed store whose keys pass through the supervisor, so it needs no port."""

    def __init__(self, rendezvous: GroupRendezvous) -> None:
        super().__init__()
        self._rendezvous = rendezvous

    def set(self, key: str, value: Any) -> None:
        self._rendezvous.store_set(f"{self._rendezvous.ranks} {key}", bytes(value))

    def get(self, key: str) -> bytes:
        return self._rendezvous.store_get(f"{self._rendezvous.ranks} {key}")

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class GlooCommunicator(Communicator):
    """A communicator that uses gloo only to move data, and sums in rank order itself.

    gloo's own reductions add in an order that depends on the tensor's size.
    """

    def __init__(self, meeting: GroupRendezvous, heartbeat: Heartbeat) -> None:
        super().__init__(meeting)
        self._heartbeat = heartbeat
        self._store = _SupervisorStore(meeting)
        self._stamp = (0, 0)  # The last collective: its pass over the model, and its index.
        self._backend = Device().create_process_group(
            self._store, self.rank_in_group, self.ranks, meeting.address
        )
        self._authenticate()

    def all_reduce(self, x: Tensor, collective_id: object) -> Tensor:
        size = len(self.ranks)
        flat = x.flatten()
        if size == 2 or len(flat) < REDUCE_SCATTER_FLOATS:
            return _sum_in_order(self._all_to_all(flat.expand(size, -1), collective_id)).view(
                x.shape
            )
        chunks = torch.nn.functional.pad(flat, (0, round_up(len(flat), size) - len(flat))).view(
            size, -1
        )
        own = _sum_in_order(self._all_to_all(chunks, collective_id))
        return (
            self._all_to_all(own.expand(size, -1), collective_id)
            .flatten()[: len(flat)]
            .view(x.shape)
        )

    def all_gather(self, x: Tensor, width: int, collective_id: object) -> Tensor:
        size = len(self.ranks)
        padded = torch.nn.functional.pad(x, (0, ceil_div(width, size) - x.shape[1]))
        received = self._all_to_all(padded.flatten().expand(size, -1), collective_id)
        parts = received.reshape(size, len(x), -1)
        return parts.transpose(0, 1).flatten(1)[:, :width].contiguous()

    def _authenticate(self) -> None:
        """Check that every peer is one of our ranks, since gloo accepts any connection.

        Each proves that it knows a key from the store, which only our ranks can read.
        """
        self._store.set(f"key {self.rank_in_group}", secrets.token_bytes(32))
        keys = [self._store.get(f"key {rank}") for rank in range(len(self.ranks))]

        def proof(sender: int, receiver: int) -> bytes:
            return hmac.digest(keys[sender], str(receiver).encode(), "sha256")

        peers = range(len(keys))
        sent = bytearray().join(proof(self.rank_in_group, other) for other in peers)
        received = self._all_to_all(
            torch.frombuffer(sent, dtype=torch.float32).view(len(keys), -1), self
        )
        expected = b"".join(proof(other, self.rank_in_group) for other in peers)
        if not hmac.compare_digest(received.numpy().tobytes(), expected):
            raise ConnectionError("something that is not one of our ranks joined their group")

    def _all_to_all(self, chunks: Tensor, collective_id: object) -> Tensor:
        """Send row r to rank r, and return the rows that the ranks sent here.

        Each row carries a stamp that only grows, to detect ranks in different collectives.
        """
        num_passes, last_index = self._stamp
        index = self._index_of(collective_id)
        if index <= last_index:
            num_passes += 1
        self._stamp = num_passes, index
        stamp = torch.tensor(self._stamp, dtype=torch.int64).view(torch.float32)
        sent = torch.cat([stamp.expand(len(chunks), -1), chunks], dim=1)
        received = torch.empty_like(sent)
        done = threading.Event()
        future = self._backend.alltoall_base(received, sent, [], []).get_future()
        future.add_done_callback(lambda _: done.set())
        with self._heartbeat.waiting_for(self.ranks):
            while not done.wait(IDLE_TICK_SECONDS):
                self._heartbeat.tick_waiting()
        try:
            future.wait()
        except RuntimeError as error:  # Another rank died, and that is the failure to report.
            raise ChannelClosed from error
        stamps = received[:, : len(stamp)].contiguous().view(torch.int64).tolist()
        if min(stamps) != max(stamps):
            self._handle_mismatch(stamps)
        return received[:, len(stamp) :]

    def _handle_mismatch(self, stamps: list[list[int]]) -> NoReturn:
        """Raise if this rank is ahead of another. Otherwise wait for the supervisor to stop it."""
        if stamps[self.rank_in_group] > min(stamps):
            behind = self.ranks[stamps.index(min(stamps))]
            raise RuntimeError(f"it skipped a collective in which rank {behind} waits")
        with self._heartbeat.waiting_for(self.ranks):
            while True:
                time.sleep(IDLE_TICK_SECONDS)
                self._heartbeat.tick_waiting()


def _sum_in_order(rows: Tensor) -> Tensor:
    return reduce(Tensor.add, rows.unbind())
