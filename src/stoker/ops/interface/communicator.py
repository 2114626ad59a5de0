"""Collectives among the ranks of a tensor-parallel or expert-parallel group."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from stoker.ops.interface.base import BaseOps


class GroupRendezvous(NamedTuple):
    """What a rank needs to connect to the other ranks of its group."""

    ranks: range
    rank: int
    shm_fd: int | None  # Shared memory that all of them have, if they are on one machine.
    shares_cores: bool  # If so, a waiting rank must not spin.
    address: str  # Of this machine, as the others see it.
    # A key-value store that the ranks share. A get waits until some rank has set the key.
    store_set: Callable[[str, bytes], None]
    store_get: Callable[[str], bytes]


class Communicator(ABC):
    """One rank's handle on a group's collectives.

    A `collective_id` is any object that identifies one call site in the model. Ranks that arrive
    with different ids exchange nothing, and the one that is ahead raises.
    """

    capturable = False  # Whether its collectives can be part of a captured step.

    def __init__(self, rendezvous: GroupRendezvous) -> None:
        self.ranks = rendezvous.ranks
        self.rank_in_group = rendezvous.ranks.index(rendezvous.rank)
        self._indices: dict[object, int] = {}

    @abstractmethod
    def all_reduce(self, x: Tensor, collective_id: object) -> Tensor:
        """Sum `x` over the ranks in rank order, so that all get the same bits at any batch size."""

    @abstractmethod
    def all_gather(self, x: Tensor, width: int, collective_id: object) -> Tensor:
        """Concatenate the ranks' columns, `width` in all. Only the last rank may have fewer."""

    def _index_of(self, collective_id: object) -> int:
        """Number the call sites in the order that they are first reached."""
        return self._indices.setdefault(collective_id, len(self._indices))


class CommunicatorOps(BaseOps):
    """Creating a back end's communicators."""

    @abstractmethod
    def create_communicator(self, rendezvous: GroupRendezvous) -> Communicator:
        """Connect to the group. Every rank of it must call this, after `start`."""
