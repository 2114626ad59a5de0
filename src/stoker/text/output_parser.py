"""Parses an assistant's text into events, with the reasoning parser and then the tool parser."""

from collections.abc import Callable

import msgspec

from stoker.errors import GenerationFailed
from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.answer_markers import AnswerMarkers, AnswerUnwrapper
from stoker.text.events import (
    Content,
    Event,
    Finish,
    Reasoning,
    ToolCallArguments,
    ToolCallEnd,
    ToolCallStart,
)
from stoker.text.reasoning import ReasoningParser, Segment
from stoker.text.tool_parsers.abstract_tool_parser import ToolParser


class OutputParser:
    """Parses one choice into reasoning, content and tool calls.

    Without `split`, reasoning is emitted as content, with its markers. Without `parallel`, calls
    after the first are dropped. A tool call within reasoning counts only if the output ends with
    it, since otherwise the model was only considering it.
    """

    def __init__(
        self,
        reasoning_config: ReasoningConfig | None,
        make_tool_parser: Callable[[], ToolParser] | None,
        *,
        split: bool,
        parallel: bool,
        answer_markers: AnswerMarkers | None = None,
    ) -> None:
        self._unwrapper = AnswerUnwrapper(answer_markers) if answer_markers else None
        self._split_reasoning = split
        self._allows_parallel = parallel
        self._reasoning_parser = ReasoningParser(reasoning_config) if reasoning_config else None
        self._tool_parser = make_tool_parser() if make_tool_parser else None
        self._reasoning_calls = (
            _CallsInReasoning(make_tool_parser()) if make_tool_parser and reasoning_config else None
        )
        self._after_reasoning: list[Segment] = []  # Held until the calls before them are decided.
        self._open_call: ToolCallStart | None = None  # The call that has not ended yet.
        self._arguments: list[str] = []
        self._has_called = False

    @property
    def in_reasoning(self) -> bool:
        return self._reasoning_parser is not None and self._reasoning_parser.in_reasoning

    @property
    def in_header(self) -> bool:
        """Whether the latest text belongs to a message's header, in a format that has them."""
        return False

    def push(self, text: str, finish: Finish | None = None) -> list[Event]:
        """Parse the next piece of text.

        With `finish` it is the last piece, and a `Finish` ends the events. Raises GenerationFailed
        at a tool call that cannot be parsed to its end.
        """
        is_last = finish is not None
        if self._reasoning_parser:
            segments = self._reasoning_parser.extract_reasoning_streaming(text, is_last)
        else:
            segments = [Segment("answer", text)]
        events = [event for segment in segments for event in self._parse_segment(segment)]
        events = list(filter(self._track, events))
        if finish is None:
            return events
        is_truncated = self._is_truncated(finish)
        rest = self._end_reasoning(allow_calls=not is_truncated)
        rest += self._parse_answer("", is_last=True, is_truncated=is_truncated)
        for event in rest:
            # What is left after a truncated call is part of a tag, and not content.
            if not (self._open_call and isinstance(event, Content)) and self._track(event):
                events.append(event)
        if self._open_call and finish.reason == "stop":
            raise _malformed_call_error(self._open_call, finish.stop_reason)
        has_called = self._has_called and finish.reason == "stop"
        return [*events, Finish("tool_calls", finish.stop_reason) if has_called else finish]

    def _is_truncated(self, finish: Finish) -> bool:
        """Whether a length limit cut the text, or a stop string that is not a call's end tag."""
        if not isinstance(finish.stop_reason, str):
            return finish.reason != "stop"
        return not (self._tool_parser and finish.stop_reason.strip() in self._tool_parser.end_tags)

    def _parse_segment(self, segment: Segment) -> list[Event]:
        """The events for one segment from the reasoning parser."""
        if segment.kind == "reasoning" and self._reasoning_calls:
            return self._reasoning_events(self._reasoning_calls.push(segment.text))
        if segment.kind in ("end_marker", "gap") and self._reasoning_calls:
            events = self._reasoning_events(self._reasoning_calls.close())
            if self._reasoning_calls.has_calls:
                self._after_reasoning.append(segment)
                return events
            return events + self._end_reasoning(allow_calls=False) + self._parse_segment(segment)
        if segment.kind == "answer" and self._reasoning_calls:
            return self._end_reasoning(allow_calls=False) + self._parse_segment(segment)
        if segment.kind == "reasoning":
            return self._reasoning_events(segment.text)
        if segment.kind in ("start_marker", "end_marker"):
            return [] if self._split_reasoning else [Content(segment.text)]
        return self._parse_answer(segment.text, is_last=False)

    def _parse_answer(self, text: str, is_last: bool, is_truncated: bool = False) -> list[Event]:
        """The events for text that follows the reasoning."""
        events: list[Event] = [Content(text)] if text else []
        if self._tool_parser:
            events = self._tool_parser.extract_tool_calls_streaming(text, is_last, is_truncated)
        return self._unwrapper.unwrap(events, is_last) if self._unwrapper else events

    def _end_reasoning(self, allow_calls: bool) -> list[Event]:
        """Emit what was held back: as tool calls if allowed and complete, or else as reasoning."""
        reasoning_calls, self._reasoning_calls = self._reasoning_calls, None
        if reasoning_calls is None:
            return []
        events = self._reasoning_events(reasoning_calls.close(is_truncated=not allow_calls))
        calls = reasoning_calls.events if allow_calls and reasoning_calls.has_calls else []
        if not calls:
            events += self._reasoning_events(reasoning_calls.held_text)
        for segment in self._after_reasoning:
            if not (calls and segment.kind == "gap"):
                events += self._parse_segment(segment)
        return events + calls

    def _reasoning_events(self, text: str) -> list[Event]:
        """The event for reasoning text, if there is any text."""
        if not text:
            return []
        return [Reasoning(text) if self._split_reasoning else Content(text)]

    def _track(self, event: Event) -> bool:
        """Track the open tool call, and return whether the event is to be emitted."""
        is_later_call = (
            isinstance(event, ToolCallStart | ToolCallArguments | ToolCallEnd) and event.index > 0
        )
        if self._open_call and not isinstance(event, ToolCallArguments | ToolCallEnd):
            raise _malformed_call_error(self._open_call)
        if is_later_call and not self._allows_parallel:
            return False
        if isinstance(event, ToolCallStart):
            self._open_call = event
            self._arguments = []
        elif isinstance(event, ToolCallArguments):
            self._arguments.append(event.text)
        elif isinstance(event, ToolCallEnd) and self._open_call:
            try:  # The parsers write valid JSON, but a number may be out of range.
                msgspec.json.decode("".join(self._arguments), type=dict[str, object])
            except (msgspec.DecodeError, RecursionError):
                raise _malformed_call_error(self._open_call) from None
            self._open_call = None
            self._has_called = True
        return True


class _CallsInReasoning:
    """Holds back tool calls within reasoning, until later text shows that they do not end it."""

    def __init__(self, tool_parser: ToolParser) -> None:
        self.events: list[Event] = []  # The events of the calls since the last other text.
        self._tool_parser = tool_parser
        self._held: list[str] = []
        self._num_released_characters = 0
        self._is_closed = False
        self._num_open_calls = 0
        self._first_index = 0  # The parser's index of the first call that is held.

    @property
    def held_text(self) -> str:
        return "".join(self._held)

    @property
    def has_calls(self) -> bool:
        """Whether the held text is one or more complete calls."""
        return bool(self.events) and not self._num_open_calls

    def push(self, text: str) -> str:
        """Parse more reasoning. Returns the text that is now known not to be a final call."""
        self._held.append(text)
        return self._release(self._tool_parser.extract_tool_calls_streaming(text, is_last=False))

    def close(self, is_truncated: bool = False) -> str:
        """End the reasoning, if it has not ended yet. Returns text as `push` does."""
        if self._is_closed:
            return ""
        self._is_closed = True
        return self._release(
            self._tool_parser.extract_tool_calls_streaming(
                "", is_last=True, is_truncated=is_truncated
            )
        )

    def _release(self, events: list[Event]) -> str:
        """Take in the tool parser's events, and return the held text up to its last content."""
        for event in events:
            if isinstance(event, Content):
                self.events = []
                self._num_open_calls = 0
            elif isinstance(event, ToolCallStart | ToolCallArguments | ToolCallEnd):
                if not self.events:
                    self._first_index = event.index
                if isinstance(event, ToolCallStart):
                    self._num_open_calls += 1
                elif isinstance(event, ToolCallEnd):
                    self._num_open_calls -= 1
                self.events.append(
                    msgspec.structs.replace(event, index=event.index - self._first_index)
                )
        if not (count := self._tool_parser.content_end - self._num_released_characters):
            return ""
        held = self.held_text
        self._held = [held[count:]]
        self._num_released_characters = self._tool_parser.content_end
        return held[:count]


def _malformed_call_error(
    call: ToolCallStart, stop_reason: str | int | None = None
) -> GenerationFailed:
    """The error for a tool call that never reached its end."""
    if isinstance(stop_reason, str):
        return GenerationFailed(
            f"The stop string {stop_reason!r} ended the reply within a call of {call.name}.",
            "Send the request without it.",
        )
    return GenerationFailed(
        f"The model wrote a call of {call.name} whose arguments cannot be read.",
        "Send the request again, or mark the tool strict so that a grammar constrains its calls.",
    )
