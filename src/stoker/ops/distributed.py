"""Groups on torch.distributed, for ranks that share no memory."""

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

from stoker.channel import Closed
from stoker.ops.interface.card import Card
from stoker.ops.interface.groups import Group, Meeting
from stoker.pulse import IDLE_TICK_SECONDS, Pulse

# Above this many floats, a second exchange costs less than sending everything to everyone.
SCATTER_FLOATS = 1 << 15


class _Announcements(Store):
    """Ranks find each other through the supervisor, so that no store needs a port."""

    def __init__(self, meeting: Meeting) -> None:
        super().__init__()
        self._meeting = meeting

    def set(self, key: str, value: Any) -> None:
        self._meeting.announce(f"{self._meeting.ranks} {key}", bytes(value))

    def get(self, key: str) -> bytes:
        return self._meeting.hear(f"{self._meeting.ranks} {key}")

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)


class TorchGroup(Group):
    """It only moves data: a library's own sums are in an order that depends on their size."""

    def __init__(self, meeting: Meeting, pulse: Pulse) -> None:
        super().__init__(meeting)
        self._pulse, self._store, self._stamp = pulse, _Announcements(meeting), (0, 0)
        self._backend = Card().collectives(self._store, self.member, self.ranks, meeting.address)
        self._authenticate()

    def sum(self, x: Tensor, site: object) -> Tensor:
        size, flat = len(self.ranks), x.flatten()
        if size == 2 or len(flat) < SCATTER_FLOATS:
            return _in_order(self._trade(flat.expand(size, -1), site)).view(x.shape)
        pieces = torch.nn.functional.pad(flat, (0, -len(flat) % size)).view(size, -1)
        own = _in_order(self._trade(pieces, site))
        return self._trade(own.expand(size, -1), site).flatten()[: len(flat)].view(x.shape)

    def gather(self, x: Tensor, width: int, site: object) -> Tensor:
        size = len(self.ranks)
        padded = torch.nn.functional.pad(x, (0, -(-width // size) - x.shape[1]))
        parts: Tensor = self._trade(padded.flatten().expand(size, -1), site).reshape(
            size, len(x), -1
        )
        return parts.transpose(0, 1).flatten(1)[:, :width].contiguous()

    def _authenticate(self) -> None:
        """gloo takes anyone's connection. Only a true rank hears what another announces."""
        self._store.set(f"key {self.member}", secrets.token_bytes(32))
        keys = [self._store.get(f"key {member}") for member in range(len(self.ranks))]

        def proof(sender: int, receiver: int) -> bytes:
            return hmac.digest(keys[sender], str(receiver).encode(), "sha256")

        members = range(len(keys))
        sent = bytearray().join(proof(self.member, other) for other in members)
        heard = self._trade(torch.frombuffer(sent, dtype=torch.float32).view(len(keys), -1), self)
        expected = b"".join(proof(other, self.member) for other in members)
        if not hmac.compare_digest(heard.numpy().tobytes(), expected):
            raise ConnectionError("something that is not one of our ranks joined their group")

    def _trade(self, pieces: Tensor, site: object) -> Tensor:
        """Row r goes to rank r, and row r of the result comes from it."""
        (lap, last), number = self._stamp, self._number(site)
        self._stamp = lap + (number <= last), number
        stamp = torch.tensor(self._stamp, dtype=torch.int64).view(torch.float32)
        sent = torch.cat([stamp.expand(len(pieces), -1), pieces], dim=1)
        received, done = torch.empty_like(sent), threading.Event()
        future = self._backend.alltoall_base(received, sent, [], []).get_future()
        future.add_done_callback(lambda _: done.set())
        with self._pulse.awaiting(self.ranks):
            while not done.wait(IDLE_TICK_SECONDS):
                self._pulse.be_patient()
        try:
            future.wait()
        except RuntimeError as error:  # Another rank has gone, and the report is to be of that.
            raise Closed from error
        stamps = received[:, : len(stamp)].contiguous().view(torch.int64).tolist()
        if min(stamps) != max(stamps):
            self._disagree(stamps)
        return received[:, len(stamp) :]

    def _disagree(self, stamps: list[list[int]]) -> NoReturn:
        if stamps[self.member] > min(stamps):
            behind = self.ranks[stamps.index(min(stamps))]
            raise RuntimeError(f"it skipped a collective in which rank {behind} waits")
        with self._pulse.awaiting(self.ranks):
            while True:
                time.sleep(IDLE_TICK_SECONDS)
                self._pulse.be_patient()


def _in_order(rows: Tensor) -> Tensor:
    return reduce(Tensor.add, rows.unbind())
