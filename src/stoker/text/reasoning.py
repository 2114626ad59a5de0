"""The reasoning parser, which separates a model's reasoning from its answer.

One parser serves every --reasoning-parser name. The markers come from the chat template, and the
name decides only whether the model reasons by default.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.scanner import SPACE, Parsing, Scanner, Sink


class ReasoningMarkers(NamedTuple):
    """The tags that begin and end a model's reasoning."""

    start: str
    end: str


THINK_MARKERS = ReasoningMarkers("<think>", "</think>")
_KNOWN_MARKERS = (
    THINK_MARKERS,
    ReasoningMarkers("[THINK]", "[/THINK]"),
    ReasoningMarkers("<seed:think>", "</seed:think>"),
    ReasoningMarkers("<thought>", "</thought>"),
)


def detect_markers(template: str) -> ReasoningMarkers | None:
    """The reasoning markers that a chat template's source uses, if any."""
    return next((pair for pair in _KNOWN_MARKERS if any(tag in template for tag in pair)), None)


_SWITCHES = ("enable_thinking", "thinking")  # Template variables that turn reasoning on or off.
_ON_BY_DEFAULT: dict[str, bool] = {
    "deepseek_r1": True,
    "deepseek_v3": False,
    "glm45": True,
    "qwen3": True,
}


def assumes_reasoning(parser: str, variables: Mapping[str, Any]) -> bool:
    """Whether the named parser takes output for reasoning even without a start marker.

    With derived markers, only the prompt or the output can begin the reasoning.
    """
    if parser not in _ON_BY_DEFAULT:
        return False
    switches = [variables[name] for name in _SWITCHES if name in variables]
    return any(switches) if switches else _ON_BY_DEFAULT[parser]


def resolve_reasoning_config(
    markers: ReasoningMarkers, prompt: str, prefill: str | None, assume_reasoning: bool
) -> ReasoningConfig | None:
    """How to parse reasoning in this prompt's output. None if it cannot begin with reasoning.

    `prefill` is the text of a final message that the output continues. With `assume_reasoning`, the
    output begins as reasoning unless the prompt has just ended it.
    """
    if prefill:
        in_reasoning = prefill.rfind(markers.start) > prefill.rfind(markers.end)
        return ReasoningConfig(*markers, starts_in_reasoning=True) if in_reasoning else None
    stripped = prompt.rstrip()
    if stripped.endswith(markers.end):
        return None
    return ReasoningConfig(
        *markers, starts_in_reasoning=assume_reasoning or stripped.endswith(markers.start)
    )


class Segment(NamedTuple):
    """A piece of the output. A "gap" is the white space between the reasoning and the answer."""

    kind: Literal["start_marker", "reasoning", "end_marker", "gap", "answer"]
    text: str


class ReasoningParser:
    """Splits one choice's output into segments, which together are all of its text."""

    def __init__(self, config: ReasoningConfig) -> None:
        self.in_reasoning = config.starts_in_reasoning
        self._config = config
        self._scanner = Scanner()
        self._segments: list[Segment] = []
        self._parsing = self._parse()

    def extract_reasoning_streaming(self, text: str, is_last: bool) -> list[Segment]:
        """Parse the next piece of output. Text that may be part of a marker is held back."""
        self._scanner.feed(text, is_last)
        next(self._parsing, None)
        segments, self._segments = self._segments, []
        return [segment for segment in segments if segment.text]

    def _parse(self) -> Parsing[None]:
        space = yield from self._scanner.read_space()
        if start_marker := (yield from self._scanner.read_tag(self._config.start_marker)):
            self.in_reasoning = True
            self._segments.append(Segment("start_marker", space + start_marker))
        else:
            self._segments.append(Segment("reasoning" if self.in_reasoning else "answer", space))
        if self.in_reasoning:
            end_marker = yield from self._scanner.stream_until(
                (self._config.end_marker,), self._make_sink("reasoning")
            )
            self.in_reasoning = False
            self._segments.append(Segment("end_marker", end_marker))
            yield from self._scanner.stream_while(SPACE, self._make_sink("gap"))
        yield from self._scanner.stream_until((), self._make_sink("answer"))

    def _make_sink(self, kind: Literal["reasoning", "gap", "answer"]) -> Sink:
        """A sink that adds its text as segments of this kind."""
        return lambda text: self._segments.append(Segment(kind, text))
