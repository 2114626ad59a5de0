"""Checks a format by parsing turns back. None of these probes is used to derive a format."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from stoker.errors import GenerationFailed
from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.derive.probes import (
    THINKING_ON,
    NoFormat,
    Prober,
    make_answer,
    make_tools,
    quote,
)
from stoker.text.derive.turn import TurnFormat
from stoker.text.events import Content, Finish, Reasoning, ToolCallArguments, ToolCallStart
from stoker.text.markers import is_tag, split_pieces
from stoker.text.output_parser import OutputParser
from stoker.text.tool_parsers.call_format import NameAndPairs
from stoker.text.tool_parsers.format_base import FormatToolParser
from stoker.text.tool_parsers.tool import ToolCall

_CONTENT = "One moment [1]: is a < b, or {c}?"
_REASONING = "First this.\nThen, <maybe>, that."
_TYPED = ToolCall(
    "get_weather",
    {
        "city": "São Paulo",
        "code": "007",
        "days": -3,
        "limit": 2.5,
        "metric": True,
        "offset": None,
    },
)
_NESTED = ToolCall(
    "get_weather_2",
    {"places": [{"name": "a, b: [c]", "open": False}], "window": {"hours": [1, 2], "tags": []}},
)
_EMPTY = ToolCall("get-time", {})
_TEXT = "say(\"hi\", 'it\\'s')\n\tif a < b: {x} & [y]\nC:\\dir"

# Writes calls, after any content, as a model would. Raises NoFormat if it cannot.
WriteCalls = Callable[[Sequence[ToolCall], str], str]


class _Parsed(NamedTuple):
    """What an output parses to."""

    reasoning: str
    content: str
    calls: list[ToolCall]


def check_calls(parser: type[FormatToolParser], turn: TurnFormat, write: WriteCalls) -> None:
    """Raise NoFormat unless the parser reads back every probe as it is written."""
    reasoning = ReasoningConfig(*turn.reasoning, False) if turn.reasoning else None
    for what, calls, content in _list_cases(parser):
        if content and not _writes_content_first(write):
            continue
        output = write(calls, content)
        tools = {tool.name: tool for tool in make_tools(calls)}
        output_parser = OutputParser(
            reasoning,
            parser.make_factory(tools),
            split=True,
            parallel=True,
            answer_markers=turn.answer_markers,
        )
        parsed = _parse(output_parser, output)
        if (
            parsed is None
            or json.dumps(parsed.calls, sort_keys=True) != json.dumps(calls, sort_keys=True)
            # A template may render the content of a turn with calls as reasoning.
            or (parsed.reasoning + parsed.content).strip() != content
        ):
            raise NoFormat(f"the output for {what} does not parse back: {quote(output)}")


def check_turn(prober: Prober, turn: TurnFormat) -> None:
    """Raise NoFormat unless an answer parses back, with any reasoning that is rendered."""
    prompt = prober.render(**THINKING_ON)
    output = turn.find_output(
        prompt, prober.render([make_answer(_CONTENT, _REASONING)], **THINKING_ON)
    )
    end = turn.answer_markers.end if turn.answer_markers else ""
    output = output.replace(_CONTENT + turn.answer_end, _CONTENT + end)
    has_reasoning = _REASONING in output
    reasoning = None
    if turn.reasoning:
        is_opened = has_reasoning and prompt.rstrip().endswith(turn.reasoning.start)
        reasoning = ReasoningConfig(*turn.reasoning, is_opened)
    parser = OutputParser(
        reasoning, None, split=True, parallel=True, answer_markers=turn.answer_markers
    )
    parsed = _parse(parser, output)
    expected = (_REASONING if has_reasoning else "", _CONTENT)
    if parsed is None or (parsed.reasoning.strip(), parsed.content.strip()) != expected:
        raise NoFormat(f"the output for an answer does not parse back: {quote(output)}")


def _writes_content_first(write: WriteCalls) -> bool:
    """Whether content comes before calls. A template may also refuse it, drop it or put it last."""
    try:
        output = write([_EMPTY], _CONTENT)
    except NoFormat:
        return False
    return _EMPTY.name in output.partition(_CONTENT)[2]


def _list_cases(parser: type[FormatToolParser]) -> Iterator[tuple[str, list[ToolCall], str]]:
    """Each probe's description, its calls and its content."""
    form = parser.call_format
    tags = filter(is_tag, split_pieces(" ".join(form.list_markers())))
    # Where strings have no closing marker, nothing tells a whole tag in one from the call's end.
    is_open_ended = isinstance(form.body, NameAndPairs) and not form.body.values[0].end.strip()
    look_alikes = " and ".join(
        tag[:-1] if is_open_ended else f"{tag[:-1]} or {tag}" for tag in sorted(set(tags))[:16]
    )
    yield "a call with typed arguments", [_TYPED], ""
    yield "a call without arguments", [_EMPTY], ""
    yield "a call with nested arguments", [_NESTED], ""
    yield "a string with quotes and newlines", [ToolCall("write", {"a": _TEXT, "b": ""})], ""
    yield "a string with markers in it", [ToolCall("write", {"a": f"a {look_alikes} b"})], ""
    yield "content before a call", [_TYPED], _CONTENT
    if form.separator is not None:
        yield "several calls", [_TYPED, _EMPTY, _NESTED], ""


def _parse(parser: OutputParser, output: str) -> _Parsed | None:
    """Parse a whole output. None if it has a malformed call."""
    try:
        events = parser.push(output, Finish("stop", None))
    except GenerationFailed:
        return None
    calls: list[list[str]] = []
    for event in events:
        if isinstance(event, ToolCallStart):
            calls.append([event.name, ""])
        elif isinstance(event, ToolCallArguments):
            calls[-1][1] += event.text
    return _Parsed(
        "".join(event.text for event in events if isinstance(event, Reasoning)),
        "".join(event.text for event in events if isinstance(event, Content)),
        [ToolCall(name, json.loads(arguments)) for name, arguments in calls],
    )
