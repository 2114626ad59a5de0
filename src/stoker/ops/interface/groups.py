"""Combining what several ranks have computed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from stoker.ops.interface.base import BaseOps


class Meeting(NamedTuple):
    """How the ranks of a group find each other."""

    ranks: range
    rank: int
    memory: int | None  # A file that all of them have, if they are on one machine.
    crowded: bool  # They share cores.
    address: str  # Of this machine, as the others see it.
    announce: Callable[[str, bytes], None]
    hear: Callable[[str], bytes]  # Waits for what some rank announces.


class Group(ABC):
    """A `site` is any object that stands for one place in the model where the ranks meet.

    Ranks that come to different sites exchange nothing, and the one that is ahead raises.
    """

    recordable = False

    def __init__(self, meeting: Meeting) -> None:
        self.ranks, self.member = meeting.ranks, meeting.ranks.index(meeting.rank)
        self._sites: dict[object, int] = {}

    @abstractmethod
    def sum(self, x: Tensor, site: object) -> Tensor:
        """Added in the order of the ranks, so that every rank has the same bits at any size."""

    @abstractmethod
    def gather(self, x: Tensor, width: int, site: object) -> Tensor:
        """Every rank's columns, side by side. Only the last rank may have fewer."""

    def _number(self, site: object) -> int:
        return self._sites.setdefault(site, len(self._sites))


class GroupOps(BaseOps):
    @abstractmethod
    def group(self, meeting: Meeting) -> Group:
        """Every rank of the group must call this, after `start`."""
