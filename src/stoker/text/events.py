"""The events that the output parser makes of an assistant's text, in the order of that text."""

from typing import Literal

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    """More of the model's reasoning."""

    text: str


class Content(Struct, frozen=True):
    """More of the answer's text."""

    text: str


class ToolCallStart(Struct, frozen=True):
    """A tool call begins. `index` counts the choice's calls from 0."""

    index: int
    id: str
    name: str


class ToolCallArguments(Struct, frozen=True):
    """More of the current tool call's arguments, which together are a JSON object."""

    index: int
    text: str


class ToolCallEnd(Struct, frozen=True):
    """A tool call is complete. A call that was truncated or is malformed has no such event."""

    index: int


class Finish(Struct, frozen=True):
    """The choice has ended. `stop_reason` is the stop string or token id that ended it, if any."""

    reason: Literal["stop", "length", "abort", "tool_calls"]
    stop_reason: str | int | None


Event = Reasoning | Content | ToolCallStart | ToolCallArguments | ToolCallEnd | Finish
