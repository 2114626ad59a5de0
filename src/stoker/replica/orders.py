"""What the ranks of a replica tell each other."""

from msgspec import Struct


class Forward(Struct, tag=True):
    """Run this stage's layers. It goes round the ring, and from each stage's head to its team."""

    columns: dict[str, bytes]
    decode: bool  # Every row wants its logits.
    hidden: bytes | None = None  # From the stage before. None: embed the ids.
    round: list[int] = []  # In lockstep, each replica's rows.
    fed: int = 0  # Tokens of the last draw, on the leader's device, for which some ids stand.


class Embed(Struct, tag=True):
    """Only that, for a step that then goes round the ring."""

    columns: dict[str, bytes]


class Logits(Struct, tag=True):
    rows: list[int]  # Of the last Forward.


class Lend(Struct, tag=True):
    """Serve the experts' part of a step in which this replica has no rows."""

    round: list[int]


class Bid(Struct, tag=True):
    """Between leaders in lockstep, before each step."""

    rows: int
    alone: bool  # A suspect: no other replica may have rows in its step.


class Save(Struct, tag=True):
    """Send your part of these units to the store."""

    pool: int
    keys: list[bytes]
    units: list[int]


class Install(Struct, tag=True):
    """Copy these rows of what the store sent into these units."""

    pool: int
    rows: list[int]
    units: list[int]
    parts: dict[int, bytearray]  # By the number of the shelf.


Order = Forward | Embed | Logits | Lend | Bid | Save | Install
