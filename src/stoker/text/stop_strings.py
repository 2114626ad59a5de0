"""Finds stop strings in a choice's text as it is streamed."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Protocol

from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.reasoning import ReasoningParser, Segment


class Segmenter(Protocol):
    """Splits a choice's output into segments, as `ReasoningParser` does."""

    in_reasoning: bool

    def extract_reasoning_streaming(self, text: str, is_last: bool) -> list[Segment]: ...


class StopStringMatcher:
    """Matches stop strings, and holds back only the text that may be the start of one.

    Stop strings apply to the answer. Within reasoning, only one that contains the end marker
    applies. With `include_stop` (include_stop_str_in_output), the match stays in the text. A
    `segmenter` finds the answer in a format that `reasoning_config` cannot describe.
    """

    def __init__(
        self,
        stops: Sequence[str],
        include_stop: bool,
        reasoning_config: ReasoningConfig | None = None,
        segmenter: Segmenter | None = None,
    ) -> None:
        self._stops = sorted(stops)
        self._include_stop = include_stop
        self._reasoning_parser = segmenter
        self._reasoning_stops: list[str] = []
        if reasoning_config and stops and not segmenter:
            self._reasoning_parser = ReasoningParser(reasoning_config)
            self._reasoning_stops = [stop for stop in stops if reasoning_config.end_marker in stop]
        self._held = ""  # Text that may be the start of a stop string.
        self._hidden: list[range] = []  # Where skipped special tokens lie in `_held`.
        self.matched: str | None = None  # The stop string that matched.

    def push(self, text: str, *, may_stop: bool = True, is_last: bool = False) -> str:
        """Add text, and return what can be sent. Nothing matches unless `may_stop` (min_tokens)."""
        if not self._stops:
            return text
        if self._reasoning_parser:
            segments = self._reasoning_parser.extract_reasoning_streaming(text, is_last)
        else:
            segments = [Segment("answer", text)]
        released = []
        for segment in segments:
            stops = self._stops if segment.kind == "answer" else self._reasoning_stops
            released.append(self._search(segment.text, stops if may_stop else ()))
            if self.matched is not None:
                break
        return "".join(released) + (self._release(len(self._held)) if is_last else "")

    def push_skipped(self, token: str, *, may_stop: bool = True) -> str:
        """Add a special token that the output omits, but that a stop string may still match."""
        if not any(token in stop for stop in self._stops):
            return ""
        self._hidden.append(range(len(self._held), len(self._held) + len(token)))
        in_reasoning = self._reasoning_parser is not None and self._reasoning_parser.in_reasoning
        return self._search(token, self._stops if may_stop and not in_reasoning else ())

    def _search(self, text: str, stops: Sequence[str]) -> str:
        """Add text, look for the match that ends first, and return what can be sent."""
        old_length = len(self._held)
        held = self._held + text
        self._held = held
        matches = [
            (index + len(stop), index, stop)
            for stop in stops
            if (index := held.find(stop, max(0, old_length - len(stop) + 1))) >= 0
        ]
        if not matches:
            starts = (i for i in range(len(held)) if self._begins_stop(held[i:]))
            return self._release(next(starts, len(held)))
        end, start, self.matched = min(matches)
        if self._include_stop:
            self._hidden = [
                token_range for token_range in self._hidden if token_range.start < start
            ]
        released = self._release(end if self._include_stop else start)
        self._held = ""
        self._hidden = []
        return released

    def _release(self, count: int) -> str:
        """Take this many characters from the held text, and leave out skipped special tokens."""
        text = self._held[:count]
        self._held = self._held[count:]
        if self._hidden:
            hidden = {index for token_range in self._hidden for index in token_range}
            text = "".join(character for index, character in enumerate(text) if index not in hidden)
            moved = (
                range(token_range.start - count, token_range.stop - count)
                for token_range in self._hidden
            )
            self._hidden = [token_range for token_range in moved if token_range.stop > 0]
        return text

    def _begins_stop(self, text: str) -> bool:
        """Whether the text is a prefix of some stop string."""
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
