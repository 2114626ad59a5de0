"""What the supervisor and an agent say about a process, beside what they relay."""

from msgspec import Struct

from stoker.control import Failure, Fork, InFlight, ToChild, ToSupervisor, Vitals, Wire

HOLDER_TICKET = 0
SILENT_MACHINE_SECONDS = 10


class Hand(Struct, tag=True):
    """Pass on a message with a connection: one left at the agent's door, or one that it dials."""

    message: Fork | Wire
    ticket: int
    dial: tuple[str, int] | None = None


class AskSpans(Struct, tag=True):
    pass


class Examine(Struct, tag=True):
    """It has hung."""

    silence: float


class Signs(Struct, tag=True):
    vitals: Vitals
    spans: list[InFlight] | None = None  # Only when asked for.


class Findings(Struct, tag=True):
    """The last word on a process."""

    failure: Failure


ToAgent = ToChild | Hand | AskSpans | Examine
FromAgent = ToSupervisor | Signs | Findings
