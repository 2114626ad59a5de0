"""Stop strings, looked for in text as it comes."""

from bisect import bisect_left
from collections.abc import Sequence

from stoker.ipc.engine_messages import ReasoningConfig
from stoker.text.reasoning import ReasoningParser, Span


class StopStrings:
    """Passes text on as soon as it cannot be the start of a stop string.

    They end the answer. Within reasoning, only one that has its closing marker counts.
    """

    def __init__(
        self, stops: Sequence[str], keep_stop: bool, thinking: ReasoningConfig | None = None
    ) -> None:
        self._stops, self._keep_stop = sorted(stops), keep_stop
        self._reasoning = ReasoningParser(thinking) if thinking and stops else None
        self._reasoning_stops = [stop for stop in stops if thinking and thinking.end_marker in stop]
        self._held = ""
        self._hidden: list[range] = []  # Where in what is held there are skipped special tokens.
        self.found: str | None = None

    def push(self, text: str, *, armed: bool = True, last: bool = False) -> str:
        if not self._stops:
            return text
        spans = self._reasoning.push(text, last) if self._reasoning else [Span("answer", text)]
        passed = []
        for span in spans:
            stops = self._stops if span.kind == "answer" else self._reasoning_stops
            passed.append(self._search(span.text, stops if armed else ()))
            if self.found is not None:
                break
        return "".join(passed) + (self._pass(len(self._held)) if last else "")

    def push_skipped(self, token: str, *, armed: bool = True) -> str:
        """A special token that the text leaves out. A stop string that spells it still matches."""
        if not any(token in stop for stop in self._stops):
            return ""
        self._hidden.append(range(len(self._held), len(self._held) + len(token)))
        in_reasoning = self._reasoning is not None and self._reasoning.inside
        return self._search(token, self._stops if armed and not in_reasoning else ())

    def _search(self, text: str, stops: Sequence[str]) -> str:
        old, held = len(self._held), self._held + text
        self._held = held
        matches = [
            (at + len(stop), at, stop)
            for stop in stops
            if (at := held.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if not matches:
            starts = (i for i in range(len(held)) if self._begins_stop(held[i:]))
            return self._pass(next(starts, len(held)))
        end, start, self.found = min(matches)
        if self._keep_stop:
            self._hidden = [place for place in self._hidden if place.start < start]
        passed = self._pass(end if self._keep_stop else start)
        self._held, self._hidden = "", []
        return passed

    def _pass(self, count: int) -> str:
        text, self._held = self._held[:count], self._held[count:]
        if self._hidden:
            hidden = {at for place in self._hidden for at in place}
            text = "".join(character for at, character in enumerate(text) if at not in hidden)
            moved = (range(place.start - count, place.stop - count) for place in self._hidden)
            self._hidden = [place for place in moved if place.stop > 0]
        return text

    def _begins_stop(self, text: str) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)
