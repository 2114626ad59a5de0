"""From the text that an assistant writes to events: its reasoning, its content and its calls."""

from collections.abc import Callable

import msgspec

from stoker.errors import GenerationFailed
from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.events import Arguments, CallEnd, CallStart, Content, Event, Finish, Reasoning
from stoker.text.reasoning import ReasoningParser, Span
from stoker.text.tool_parsers.format import CallFormat


class OutputParser:
    """Reads one choice. Raises GenerationFailed at a call that cannot be read to its end.

    Without `split`, reasoning is content, with its markers. Either way a call within it was only
    considered, unless the output ends there.
    """

    def __init__(
        self,
        thinking: ReasoningConfig | None,
        calls: Callable[[], CallFormat] | None,
        *,
        split: bool,
        parallel: bool,
    ) -> None:
        self._split, self._parallel = split, parallel
        self._reasoning = ReasoningParser(thinking) if thinking else None
        self._calls = calls() if calls else None
        self._considered = _ConsideredCalls(calls()) if calls and thinking else None
        self._after_reasoning: list[Span] = []  # Held behind calls that end the reasoning.
        self._open: CallStart | None = None
        self._arguments: list[str] = []
        self._called = False

    @property
    def in_reasoning(self) -> bool:
        return self._reasoning is not None and self._reasoning.inside

    def push(self, text: str, finish: Finish | None = None) -> list[Event]:
        last = finish is not None
        spans = self._reasoning.push(text, last) if self._reasoning else [Span("answer", text)]
        events = [event for span in spans for event in self._read(span)]
        events = list(filter(self._follow, events))
        if finish is None:
            return events
        cut = self._is_cut(finish)
        rest = self._end_reasoning(calls_count=not cut)
        rest += self._calls.push("", True, cut) if self._calls else []
        for event in rest:
            # What is left of a call that was cut off is part of a tag, and not content.
            if not (self._open and isinstance(event, Content)) and self._follow(event):
                events.append(event)
        if self._open and finish.reason == "stop":
            raise _broken(self._open, finish.stop_reason)
        called = self._called and finish.reason == "stop"
        return [*events, Finish("tool_calls", finish.stop_reason) if called else finish]

    def _is_cut(self, finish: Finish) -> bool:
        """A stop string cuts the text too, unless it is a tag that ends a call."""
        if not isinstance(finish.stop_reason, str):
            return finish.reason == "length"
        return not (self._calls and finish.stop_reason.strip() in self._calls.closers)

    def _read(self, span: Span) -> list[Event]:
        if span.kind == "reasoning" and self._considered:
            return self._thought(self._considered.push(span.text))
        if span.kind in ("closing", "gap") and self._considered:
            events = self._thought(self._considered.close())
            if self._considered.has_calls:
                self._after_reasoning.append(span)
                return events
            return events + self._end_reasoning(calls_count=False) + self._read(span)
        if span.kind == "answer" and self._considered:
            return self._end_reasoning(calls_count=False) + self._read(span)
        if span.kind == "reasoning":
            return self._thought(span.text)
        if span.kind in ("opening", "closing"):
            return [] if self._split else [Content(span.text)]
        if self._calls:
            return self._calls.push(span.text, False)
        return [Content(span.text)] if span.text else []

    def _end_reasoning(self, calls_count: bool) -> list[Event]:
        """Give out what was held: as calls if they count and are whole, or else as reasoning."""
        considered, self._considered = self._considered, None
        if considered is None:
            return []
        events = self._thought(considered.close(cut=not calls_count))
        calls = considered.events if calls_count and considered.has_calls else []
        if not calls:
            events += self._thought(considered.held)
        for span in self._after_reasoning:
            if not (calls and span.kind == "gap"):
                events += self._read(span)
        return events + calls

    def _thought(self, text: str) -> list[Event]:
        if not text:
            return []
        return [Reasoning(text) if self._split else Content(text)]

    def _follow(self, event: Event) -> bool:
        """Keep track of the open call, and say whether the event is to be given out."""
        further = isinstance(event, CallStart | Arguments | CallEnd) and event.index > 0
        if self._open and not isinstance(event, Arguments | CallEnd):
            raise _broken(self._open)
        if further and not self._parallel:
            return False
        if isinstance(event, CallStart):
            self._open, self._arguments = event, []
        elif isinstance(event, Arguments):
            self._arguments.append(event.text)
        elif isinstance(event, CallEnd) and self._open:
            try:  # The parsers write valid JSON, but a number may be out of range.
                msgspec.json.decode("".join(self._arguments), type=dict[str, object])
            except (msgspec.DecodeError, RecursionError):
                raise _broken(self._open) from None
            self._open, self._called = None, True
        return True


class _ConsideredCalls:
    """Holds back the calls within reasoning, until other text shows that they are not its end."""

    def __init__(self, parser: CallFormat) -> None:
        self.events: list[Event] = []  # Of the calls since the last text.
        self._parser = parser
        self._held: list[str] = []
        self._released = 0  # Characters.
        self._closed = False
        self._unfinished = 0  # Calls.
        self._first = 0  # The parser's index of the first call that is held.

    @property
    def held(self) -> str:
        return "".join(self._held)

    @property
    def has_calls(self) -> bool:
        """Whether what is held is one or more whole calls."""
        return bool(self.events) and not self._unfinished

    def push(self, text: str) -> str:
        """Gives the text that is now known to be reasoning."""
        self._held.append(text)
        return self._release(self._parser.push(text, False))

    def close(self, cut: bool = False) -> str:
        closed, self._closed = self._closed, True
        return "" if closed else self._release(self._parser.push("", True, cut))

    def _release(self, events: list[Event]) -> str:
        for event in events:
            if isinstance(event, Content):
                self.events, self._unfinished = [], 0
            elif isinstance(event, CallStart | Arguments | CallEnd):
                if not self.events:
                    self._first = event.index
                self._unfinished += isinstance(event, CallStart) - isinstance(event, CallEnd)
                self.events.append(msgspec.structs.replace(event, index=event.index - self._first))
        if not (count := self._parser.content_end - self._released):
            return ""
        held = self.held
        self._held, self._released = [held[count:]], self._parser.content_end
        return held[:count]


def _broken(call: CallStart, stop_reason: str | int | None = None) -> GenerationFailed:
    if isinstance(stop_reason, str):
        return GenerationFailed(
            f"The stop string {stop_reason!r} ended the reply within a call of {call.name}.",
            "Send the request without it.",
        )
    return GenerationFailed(
        f"The model wrote a call of {call.name} whose arguments cannot be read.",
        "Send the request again, or mark the tool strict so that a grammar holds its calls.",
    )
