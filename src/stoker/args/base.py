"""The types that the tables of flags and environment variables are built from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple


class InvalidValue(Exception):
    """A value that cannot be parsed. The caller adds the name of its flag to the message."""


class AdjustedValue(NamedTuple):
    """A value that was accepted in a changed form, with a notice that says how."""

    value: Any
    notice: str


@dataclass(frozen=True)
class ArgType:
    """How many values a flag takes, and how each one is parsed."""

    metavar: str
    parse: Callable[[str], Any]
    arity: Literal["switch", "one", "optional", "many"] = "one"
    unset_values: tuple[str, ...] = ("", "None")  # Values that leave the default in place.
    is_json: bool = False  # Takes dotted keys, and a mapping in the config file.
    is_secret: bool = False
    is_numeric: bool = False


@dataclass(frozen=True, eq=False)
class Flag:
    """One row of a table: a flag or an environment variable."""

    names: tuple[str, ...]
    arg_type: ArgType
    help: str
    config_path: str = ""  # The dotted path of the Config field that it sets, if any.
    ignore_reason: str = ""  # Set if the flag is accepted but ignored.
    # Set if the flag is refused: any other value is an error, with `help` as the remedy.
    allowed_values: tuple[object, ...] | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_refused(self) -> bool:
        return self.allowed_values is not None


def supported(names: str, arg_type: ArgType, config_path: str, help: str) -> Flag:
    """Define a flag that takes effect. `names` are separated by spaces, the main one first."""
    return Flag(tuple(names.split()), arg_type, help, config_path=config_path)


def ignored(names: str, arg_type: ArgType, reason: str) -> Flag:
    """Define a flag that is accepted with a log line, because it changes no result."""
    return Flag(tuple(names.split()), arg_type, reason, ignore_reason=reason)


def refused(names: str, arg_type: ArgType, remedy: str, *, unless: tuple[object, ...] = ()) -> Flag:
    """Define a flag for a feature that is not implemented.

    `unless` lists the values that leave the feature off. A switch may always be off.
    """
    allowed_values = (False,) if arg_type.arity == "switch" else unless
    return Flag(tuple(names.split()), arg_type, remedy, allowed_values=allowed_values)
