"""The reasoning parser, which separates a model's reasoning from its answer.

One parser serves every --reasoning-parser name. The markers come from the chat template. A name
decides whether the model reasons by default, and gives the markers if the template shows none.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.scanner import SPACE, Parsing, Scanner, Sink


class ReasoningMarkers(NamedTuple):
    """The tags that begin and end a model's reasoning."""

    start: str
    end: str


APPEND_THINK = "minimax_m2_append_think"  # Leaves the reasoning in the content, with both markers.
THINK_MARKERS = ReasoningMarkers("<think>", "</think>")
_GEMMA_MARKERS = ReasoningMarkers("<|channel>thought", "<channel|>")
_GRANITE_MARKERS = ReasoningMarkers("Here is my thought process:", "Here is my response:")
_MISTRAL_MARKERS = ReasoningMarkers("[THINK]", "[/THINK]")
_SEED_MARKERS = ReasoningMarkers("<seed:think>", "</seed:think>")
_KNOWN_MARKERS = (
    _GEMMA_MARKERS,
    THINK_MARKERS,
    _MISTRAL_MARKERS,
    _GRANITE_MARKERS,
    _SEED_MARKERS,
    ReasoningMarkers("<thought>", "</thought>"),
)


def detect_markers(template: str) -> ReasoningMarkers | None:
    """The reasoning markers that a chat template's source uses, if any."""
    return next((pair for pair in _KNOWN_MARKERS if any(tag in template for tag in pair)), None)


_SWITCHES = ("enable_thinking", "thinking")  # Template variables that turn reasoning on or off.


class ReasoningFormat(NamedTuple):
    """What a --reasoning-parser name says about a model."""

    # Whether it reasons if no variable says so. None: it always writes the start marker itself.
    is_on_by_default: bool | None
    markers: ReasoningMarkers = THINK_MARKERS
    yields_to_template: bool = True  # Markers in the template win, since the models differ.


REASONING_PARSERS: dict[str, ReasoningFormat] = {
    "deepseek_r1": ReasoningFormat(True),
    "deepseek_v3": ReasoningFormat(False),
    "deepseek_v4": ReasoningFormat(True),
    "gemma4": ReasoningFormat(None, _GEMMA_MARKERS, yields_to_template=False),
    "glm45": ReasoningFormat(True),
    "granite": ReasoningFormat(None, _GRANITE_MARKERS),
    "kimi_k2": ReasoningFormat(True),
    "minimax_m2": ReasoningFormat(True),
    APPEND_THINK: ReasoningFormat(True),
    "mistral": ReasoningFormat(None, _MISTRAL_MARKERS),
    "nemotron_v3": ReasoningFormat(True),
    "olmo3": ReasoningFormat(True),
    "qwen3": ReasoningFormat(True),
    "seed_oss": ReasoningFormat(None, _SEED_MARKERS),
}


def choose_markers(parser: str, in_template: ReasoningMarkers | None) -> ReasoningMarkers:
    """The markers for one of Stoker's own parsers, given those that the chat template shows."""
    form = REASONING_PARSERS[parser]
    return in_template if in_template and form.yields_to_template else form.markers


def assumes_reasoning(parser: str, variables: Mapping[str, Any]) -> bool:
    """Whether the named parser takes output for reasoning even without a start marker.

    With derived markers, only the prompt or the output can begin the reasoning.
    """
    form = REASONING_PARSERS.get(parser)
    if form is None or form.is_on_by_default is None:
        return False
    has_switch = any(name in variables for name in _SWITCHES)
    return asks_for_reasoning(variables) if has_switch else form.is_on_by_default


def asks_for_reasoning(variables: Mapping[str, Any]) -> bool:
    """Whether a template variable turns reasoning on."""
    return any(variables.get(name) for name in _SWITCHES)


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


def _list_spellings(marker: str) -> tuple[str, ...]:
    """A marker, and the contraction that Granite also writes for its phrases."""
    return (
        (marker, marker.replace("Here is", "Here's")) if marker in _GRANITE_MARKERS else (marker,)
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
        starts = _list_spellings(self._config.start_marker)
        if start_marker := (yield from self._scanner.read_tag(*starts)):
            self.in_reasoning = True
            if start_marker[-1].isalpha():  # It names a channel, and the newline ends that name.
                start_marker += yield from self._scanner.read_tag("\n")
            self._segments.append(Segment("start_marker", space + start_marker))
        else:
            self._segments.append(Segment("reasoning" if self.in_reasoning else "answer", space))
        if self.in_reasoning:
            end_marker = yield from self._scanner.stream_until(
                _list_spellings(self._config.end_marker), self._make_sink("reasoning")
            )
            self.in_reasoning = False
            self._segments.append(Segment("end_marker", end_marker))
            yield from self._scanner.stream_while(SPACE, self._make_sink("gap"))
        yield from self._scanner.stream_until((), self._make_sink("answer"))

    def _make_sink(self, kind: Literal["reasoning", "gap", "answer"]) -> Sink:
        """A sink that adds its text as segments of this kind."""
        return lambda text: self._segments.append(Segment(kind, text))
