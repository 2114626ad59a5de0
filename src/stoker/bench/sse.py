"""Server-sent events, from bytes that may be cut anywhere."""

import codecs
import re
from typing import NamedTuple

_LINE_END = re.compile(rb"\r\n|\r|\n")


class Event(NamedTuple):
    name: str
    data: str


class EventReader:
    def __init__(self) -> None:
        self._partial = b""
        self._after_cr = False
        self._name = ""
        self._data: list[bytes] = []

    def feed(self, piece: bytes) -> list[Event]:
        """The events that this piece completes."""
        if not piece:
            return []
        # A CR ends its line at once, so that no event waits for the next piece.
        if self._after_cr:
            piece = piece.removeprefix(b"\n")
        self._after_cr = piece.endswith(b"\r")
        *lines, self._partial = _LINE_END.split(self._partial + piece)
        return [event for line in lines if (event := self._take(line))]

    def close(self) -> list[Event]:
        """The last event, from a server that ends without a blank line."""
        return self.feed(b"\r\r")

    def _take(self, line: bytes) -> Event | None:
        if not line:
            event = Event(self._name, b"\n".join(self._data).decode(errors="replace").strip())
            self._name, self._data = "", []
            return event if event.data else None
        field, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        if field == b"event":
            self._name = value.decode(errors="replace").strip()
        elif field in (b"data", b"error"):
            self._data.append(value.removeprefix(b" "))
            if field == b"error":  # Not in the standard, but some servers report failures so.
                self._name = "error"
        return None
