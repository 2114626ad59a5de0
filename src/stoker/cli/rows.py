"""What a row in the tables of flags and environment variables is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class BadValue(Exception):
    """Says what is wrong with a value. The caller adds whose value it was."""


class Noted(NamedTuple):
    """A value that was taken, but not quite as it was given."""

    value: Any
    notice: str


@dataclass(frozen=True)
class Kind:
    """How many words a flag takes, and how each is read."""

    metavar: str
    read: Callable[[str], Any]
    takes: Literal["switch", "one", "optional", "many"] = "one"
    unset: tuple[str, ...] = ("", "None")  # Words that leave the default in place.
    json: bool = False  # Takes dotted keys, and a mapping in the config file.
    secret: bool = False
    numeric: bool = False


@dataclass(frozen=True, eq=False)
class Flag:
    """A flag or an environment variable."""

    names: tuple[str, ...]
    kind: Kind
    help: str
    sets: str = ""  # A dotted path in Config.
    notice: str = ""  # Logged when it is accepted.
    only: tuple[object, ...] | None = None  # Any other value is refused, with `help` as the reason.

    @property
    def name(self) -> str:
        return self.names[0]


def works(names: str, kind: Kind, sets: str, help: str) -> Flag:
    return Flag(tuple(names.split()), kind, help, sets=sets)


def ignored(names: str, kind: Kind, reason: str) -> Flag:
    return Flag(tuple(names.split()), kind, reason, notice=reason)


def refused(
    names: str, kind: Kind, remedy: str, *, but: tuple[object, ...] = (), notice: str = ""
) -> Flag:
    """`but` lists the values that ask for nothing unbuilt. A switch may always be off."""
    only = (False,) if kind.takes == "switch" else but
    return Flag(tuple(names.split()), kind, remedy, notice=notice, only=only)
