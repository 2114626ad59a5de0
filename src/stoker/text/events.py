"""What an assistant's output is made of, in the order in which it was written."""

from typing import Literal

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    text: str


class Content(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    index: int
    id: str
    name: str


class Arguments(Struct, frozen=True):
    """More of the JSON object of the call that was started last."""

    index: int
    text: str


class CallEnd(Struct, frozen=True):
    """A call that was cut off, or that the model broke, has none."""

    index: int


class Finish(Struct, frozen=True):
    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None


Event = Reasoning | Content | CallStart | Arguments | CallEnd | Finish
