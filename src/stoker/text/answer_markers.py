"""Removes the markers that some formats put around the text of an answer."""

from typing import NamedTuple

from stoker.text.events import Content, Event
from stoker.text.markers import (
    first_characters,
    first_tag,
    leading_space,
    read_marker,
    skip_marker,
    trailing_space,
)
from stoker.text.scanner import Parsing, Scanner


class AnswerMarkers(NamedTuple):
    """The markers that may begin an answer, in their order, and the one that ends it."""

    starts: tuple[str, ...]
    end: str

    def list_markers(self) -> tuple[str, ...]:
        return (*self.starts, self.end)


class AnswerUnwrapper:
    """Removes the markers from one choice's content. Text outside them is kept."""

    def __init__(self, markers: AnswerMarkers) -> None:
        self._markers = markers
        self._pieces: list[str] = []
        self._restart()

    def unwrap(self, events: list[Event], is_last: bool) -> list[Event]:
        """The next events of the answer, without markers. A possible marker is held back."""
        unwrapped: list[Event] = []
        for event in events:
            if isinstance(event, Content):
                unwrapped += self._push(event.text, is_last=False)
            else:
                unwrapped += [*self._push("", is_last=True), event]
        return unwrapped + self._push("", is_last=True) if is_last else unwrapped

    def _restart(self) -> None:
        self._scanner = Scanner()
        self._parsing = self._parse()

    def _push(self, text: str, is_last: bool) -> list[Event]:
        self._scanner.feed(text, is_last)
        next(self._parsing, None)
        if is_last:
            self._restart()
        content = "".join(self._pieces)
        self._pieces.clear()
        return [Content(content)] if content else []

    def _parse(self) -> Parsing[None]:
        scanner = self._scanner
        end = self._markers.end
        end_tag = leading_space(end) + first_tag(end)
        while (yield from scanner.peek()):
            for start in self._markers.starts:
                if (yield from read_marker(scanner, start)):
                    yield from scanner.read_tag(trailing_space(start))
            while character := (
                yield from scanner.stream_before(first_characters([end]), self._pieces.append)
            ):
                if (yield from read_marker(scanner, end_tag, "optional")):
                    yield from skip_marker(scanner, end.removeprefix(end_tag))
                    yield from scanner.read_space()
                    break
                self._pieces.append((yield from scanner.read_tag(character)))
