"""An incremental parser of server-sent events (SSE), for bytes that may be split anywhere."""

import codecs
import re
from typing import NamedTuple

_LINE_END = re.compile(rb"\r\n|\r|\n")


class Event(NamedTuple):
    """One event: its `event` field, which is usually empty, and its `data`."""

    name: str
    data: str


class EventParser:
    """Parses one stream. Lines may end in LF, CRLF or CR."""

    def __init__(self) -> None:
        self._partial_line = b""
        self._is_after_cr = False
        self._name = ""
        self._data: list[bytes] = []

    def feed(self, piece: bytes) -> list[Event]:
        """Return the events that this piece of the stream completes."""
        if not piece:
            return []
        # A CR ends its line at once, so that no event waits for the next piece.
        if self._is_after_cr:
            piece = piece.removeprefix(b"\n")
        self._is_after_cr = piece.endswith(b"\r")
        *lines, self._partial_line = _LINE_END.split(self._partial_line + piece)
        return [event for line in lines if (event := self._parse_line(line))]

    def close(self) -> list[Event]:
        """Return the last event, if the server ended without a blank line."""
        return self.feed(b"\r\r")

    def _parse_line(self, line: bytes) -> Event | None:
        if not line:
            event = Event(self._name, b"\n".join(self._data).decode(errors="replace").strip())
            self._name = ""
            self._data = []
            return event if event.data else None
        field, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
        if field == b"event":
            self._name = value.decode(errors="replace").strip()
        elif field in (b"data", b"error"):
            self._data.append(value.removeprefix(b" "))
            if field == b"error":  # Not in the standard, but some servers use it.
                self._name = "error"
        return None
