"""What ranks and the store say to each other. Nothing is owed an answer."""

from blake3 import blake3
from msgspec import Struct

BATCH_BYTES = 4 << 20  # A message's payload, unless one unit is larger.
BATCH_UNITS = 64


class Shelf(Struct, frozen=True):
    """One rank's part of every unit of one pool, of one model."""

    label: bytes
    size: int

    def name(self, key: bytes) -> bytes:
        return blake3(self.label + key).digest()


class Need(Struct):
    """What one pool needs for a hit."""

    shelves: list[Shelf]
    reach: int | None  # This many units before the hit's end. None: all from `start` on.
    start: int = 0


class Fetch(Struct, tag=True):
    ticket: int
    keys: list[bytes]  # Of a sequence's blocks, from its first.
    ends: list[int]  # Where a hit may end, in blocks, rising.
    needs: list[Need]  # By pool.


class Cancel(Struct, tag=True):
    ticket: int
    late: bool


class Put(Struct, tag=True):
    """The payload is a row for each key."""

    shelf: Shelf
    keys: list[bytes]
    unsent: int = 0  # Rows that were dropped since the last Put.


class Used(Struct, tag=True):
    """These units were hit, and so are worth keeping."""

    pool: int
    shelves: list[Shelf]
    keys: list[bytes]


class Forget(Struct, tag=True):
    shelves: list[Shelf]
    keys: list[bytes]


class Found(Struct, tag=True):
    ticket: int
    end: int  # Of the hit that follows. 0: none.
    shared: int  # How far the first pool alone reaches.
    units: int


class Units(Struct, tag=True):
    """The payload is, shelf by shelf, a row for each key."""

    ticket: int
    pool: int
    keys: list[bytes]


class Done(Struct, tag=True):
    """After the last of the units, or the first that could not be read."""

    ticket: int


class Lacking(Struct, tag=True):
    """Of those that were used."""

    pool: int
    keys: list[bytes]


ToStore = Fetch | Cancel | Put | Used | Forget
FromStore = Found | Units | Done | Lacking


def batch_units(unit_bytes: int) -> int:
    return max(1, min(BATCH_UNITS, BATCH_BYTES // unit_bytes))
