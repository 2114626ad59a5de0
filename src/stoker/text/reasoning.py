"""Telling a model's reasoning from its answer."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from stoker.config import ReasoningParserName
from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.scanner import SPACE, Reading, Scanner, Sink


class Markers(NamedTuple):
    opening: str
    closing: str


THINK = Markers("<think>", "</think>")
MARKERS = (
    THINK,
    Markers("[THINK]", "[/THINK]"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("<thought>", "</thought>"),
)


def markers_of(template: str) -> Markers | None:
    return next((pair for pair in MARKERS if any(tag in template for tag in pair)), None)


_SWITCHES = ("enable_thinking", "thinking")  # Template variables that turn reasoning on or off.
_ON_BY_DEFAULT: dict[ReasoningParserName, bool] = {
    "deepseek_r1": True,
    "deepseek_v3": False,
    "glm45": True,
    "qwen3": True,
}


def always_reasons(parser: ReasoningParserName, variables: Mapping[str, Any]) -> bool:
    """Whether a reasoning parser takes the output for reasoning though nothing opened it."""
    switches = [variables[name] for name in _SWITCHES if name in variables]
    return any(switches) if switches else _ON_BY_DEFAULT[parser]


def thinking_after(
    markers: Markers, prompt: str, continued: str | None, assumed: bool
) -> ReasoningConfig | None:
    """How the output of a prompt begins. None if it cannot begin with reasoning.

    `continued` is the text of a final message that the output goes on from. With `assumed`, the
    output is reasoning unless the prompt says otherwise.
    """
    if continued:
        inside = continued.rfind(markers.opening) > continued.rfind(markers.closing)
        return ReasoningConfig(*markers, starts_in_reasoning=True) if inside else None
    end = prompt.rstrip()
    if end.endswith(markers.closing):
        return None
    return ReasoningConfig(*markers, starts_in_reasoning=assumed or end.endswith(markers.opening))


class Span(NamedTuple):
    """Part of an output. A gap is the white space between the reasoning and the answer."""

    kind: Literal["opening", "reasoning", "closing", "gap", "answer"]
    text: str


class ReasoningParser:
    """Cuts an output into spans, which together are all of its text."""

    def __init__(self, thinking: ReasoningConfig) -> None:
        self.inside = thinking.starts_in_reasoning
        self._thinking = thinking
        self._text = Scanner()
        self._spans: list[Span] = []
        self._reading = self._read()

    def push(self, text: str, last: bool) -> list[Span]:
        self._text.feed(text, last)
        next(self._reading, None)
        spans, self._spans = self._spans, []
        return [span for span in spans if span.text]

    def _read(self) -> Reading[None]:
        space = yield from self._text.space()
        if opening := (yield from self._text.take(self._thinking.start_marker)):
            self.inside = True
            self._spans.append(Span("opening", space + opening))
        else:
            self._spans.append(Span("reasoning" if self.inside else "answer", space))
        if self.inside:
            closing = yield from self._text.until(
                (self._thinking.end_marker,), self._to("reasoning")
            )
            self.inside = False
            self._spans.append(Span("closing", closing))
            yield from self._text.run(SPACE, self._to("gap"))
        yield from self._text.until((), self._to("answer"))

    def _to(self, kind: Literal["reasoning", "gap", "answer"]) -> Sink:
        return lambda text: self._spans.append(Span(kind, text))
