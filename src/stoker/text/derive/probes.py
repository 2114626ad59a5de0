"""Renders probe turns of the assistant through a chat template, and compares their texts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from stoker.logs import escape_control_chars
from stoker.text.markers import is_tag, split_pieces
from stoker.text.template import REASONING_KEYS, ChatTemplate, Message, TemplateFailed
from stoker.text.tool_parsers.call_format import (
    TEXT_STYLES,
    TYPE_NAMES,
    CallIds,
    CallStyle,
    make_named_id,
)
from stoker.text.tool_parsers.tool import Tool, ToolCall, to_json

# A turn or a marker that is longer is refused, which bounds all the work on them.
MAX_TURN_CHARACTERS = 8_000
MAX_MARKER_CHARACTERS = 256

THINKING_ON: dict[str, Any] = {"enable_thinking": True, "thinking": True}
THINKING_OFF: dict[str, Any] = {"enable_thinking": False, "thinking": False}
SHORT_IDS = ("probeidaa", "probeidbb", "probeidcc")

_QUESTION = "probequestion"


class NoFormat(Exception):
    """No format could be derived, or it failed its check. The message is a clause that says why."""


class Prober:
    """Renders what follows a user's question. Each rendering has its own `RenderBudget`."""

    def __init__(
        self, template: ChatTemplate, variables: Mapping[str, Any], needs_parts: bool
    ) -> None:
        self.source = template.source
        self._template = template
        self._variables = dict(variables)
        self._needs_parts = needs_parts

    def render(
        self, turns: Sequence[Message] = (), tools: Sequence[Tool] = (), **variables: Any
    ) -> str:
        """The text of these turns, or the generation prompt if there are none."""
        return self._render(turns, tools or self._default_tools, variables)

    def try_render(
        self, turns: Sequence[Message] = (), tools: Sequence[Tool] = (), **variables: Any
    ) -> str:
        """Like `render`, but returns "" if the template refuses."""
        try:
            return self.render(turns, tools, **variables)
        except NoFormat:
            return ""

    @cached_property
    def _default_tools(self) -> list[Tool]:
        """No tools, unless the template fails without any, as a `tool_use` template may."""
        try:
            self._render((), (), {})
        except NoFormat:
            return make_tools([ToolCall("probetool", {})])
        return []

    def _render(
        self, turns: Sequence[Message], tools: Sequence[Tool], variables: dict[str, Any]
    ) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *turns]
        if self._needs_parts:
            messages = [_with_parts(message) for message in messages]
        variables = self._variables | variables | {"tools": [*map(_define, tools)] or None}
        variables["add_generation_prompt"] = not turns
        try:
            text = self._template.render(messages, **variables)
        except TemplateFailed as error:
            raise NoFormat(f"the chat template fails with {quote(str(error))}") from None
        _, found, text = text.rpartition(_QUESTION)
        if not found:
            raise NoFormat("the chat template leaves out what the user says")
        if len(text) > MAX_TURN_CHARACTERS:
            raise NoFormat(f"the chat template writes over {MAX_TURN_CHARACTERS:,} characters")
        return text


def make_answer(content: str, reasoning: str = "") -> Message:
    message = {"role": "assistant", "content": content}
    return message | dict.fromkeys(REASONING_KEYS if reasoning else (), reasoning)


def make_call_turns(
    calls: Sequence[ToolCall],
    style: CallStyle = "mapping",
    ids: CallIds = "short",
    content: str = "",
    reasoning: str = "",
) -> list[Message]:
    """The assistant's messages for these calls, in the form that a template takes."""
    message = make_answer(content, reasoning)
    if style == "metadata":
        turns = [make_answer(to_json(each.arguments)) | {"metadata": each.name} for each in calls]
        return [message, *turns] if content else turns
    message["tool_calls"] = []
    for index, call in enumerate(calls):
        call_id = SHORT_IDS[index]
        if ids == "named":
            call_id = make_named_id(call.name, index)
        elif ids == "any":
            call_id = f"chatcmpl-tool-{call_id}"
        arguments = to_json(call.arguments) if style in TEXT_STYLES else call.arguments
        function = {"name": call.name, "arguments": arguments}
        message["tool_calls"].append({"id": call_id, "type": "function", "function": function})
    if style == "null_content" and not content:
        message["content"] = None
    return [message]


def make_tools(calls: Sequence[ToolCall]) -> list[Tool]:
    """Tools whose schemas describe the arguments of these calls."""
    arguments: dict[str, dict[str, Any]] = {}
    for call in calls:
        arguments.setdefault(call.name, {}).update(call.arguments)
    return [Tool(name, _describe(values)) for name, values in arguments.items()]


def common_prefix(*texts: str) -> str:
    """The longest text with which all of these begin, without a part of a tag or a word."""
    return "".join(_take_common([split_pieces(text) for text in texts]))


def common_suffix(*texts: str) -> str:
    """The longest text with which all of these end, without a part of a tag or a word."""
    return "".join(reversed(_take_common([split_pieces(text)[::-1] for text in texts])))


def common_markers(first: str, *others: str) -> str:
    """Like `common_prefix`, but a tag stays with a word that follows it in the first text."""
    prefix = common_prefix(first, *others)
    last = "".join(split_pieces(prefix)[-1:])
    is_joined = is_tag(last) and first.removeprefix(prefix)[:1].isalpha()
    return prefix.removesuffix(last) if is_joined else prefix


def quote(text: str) -> str:
    """The start of a template's or a model's text, for an error message."""
    return escape_control_chars(repr(text[:120])) + ("..." if len(text) > 120 else "")


def _take_common(texts: list[list[str]]) -> list[str]:
    """The pieces with which all of these lists begin."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False))
    return [column[0] for column in columns]


def _with_parts(message: Message) -> Message:
    text = message["content"]
    return message if text is None else message | {"content": [{"type": "text", "text": text}]}


def _define(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": "A tool.", "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _describe(value: Any) -> dict[str, Any]:
    """A schema for a value, with the optional keywords that some templates require."""
    schema: dict[str, Any] = {"type": TYPE_NAMES[type(value)], "description": "A value."}
    if value is None:
        schema |= {"type": "integer", "nullable": True}
    elif isinstance(value, list):
        schema["items"] = _describe(value[0] if value else "")
    elif isinstance(value, dict):
        schema["properties"] = {key: _describe(each) for key, each in value.items()}
        schema |= {"required": [], "additionalProperties": False}
    return schema
