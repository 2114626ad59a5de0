"""The stored form of a background response's events: its server-sent events, deflated.

Deltas repeat nearly all of their bytes, so this takes a tenth of the memory. Every piece ends on a
byte boundary and none is final, so pieces from different processes make one stream.
"""

import zlib
from typing import Literal

from stoker.api.wire import Json, encode_named_event

EVENT_END = b"\n\n"  # JSON has no raw line break, so this occurs nowhere else.
MAX_INFLATED_BYTES = 256 << 10  # In one call, which bounds its time.

_WINDOW_BITS = -12  # A raw stream with a small window, so that a writer's state takes 32 KiB.
_MEMORY_LEVEL = 5
# The protocol has no event for a cancellation, and `incomplete` is the nearest that ends a stream.
_LAST_EVENT_TYPES = {"failed": "response.failed", "cancelled": "response.incomplete"}


class EventDeflater:
    """Deflates a run of events, in pieces that can each be read as soon as they are written."""

    def __init__(self, level: Literal[0, 1] = 1) -> None:
        self._deflater = zlib.compressobj(level, wbits=_WINDOW_BITS, memLevel=_MEMORY_LEVEL)

    def deflate(self, events: bytes) -> bytes:
        return self._deflater.compress(events) + self._deflater.flush(zlib.Z_SYNC_FLUSH)


def pack_events(events: bytes) -> bytes:
    """Make a stream's first or last piece. It is not compressed, so it is fast at any size."""
    return EventDeflater(level=0).deflate(events)


def pack_last_event(response: Json, sequence_number: int) -> bytes:
    """Make the piece with the event that ends a response in this state."""
    kind = _LAST_EVENT_TYPES.get(response["status"], "response.completed")
    event = {"type": kind, "response": response, "sequence_number": sequence_number}
    return pack_events(encode_named_event(event))


class EventInflater:
    """Turns the stored form, cut at any points, back into whole events."""

    def __init__(self, first_number: int) -> None:
        """Events before the one with this sequence number are dropped."""
        self.next_number = 0
        self._first_number = first_number
        self._inflater = zlib.decompressobj(_WINDOW_BITS)
        self._partial = bytearray()
        self.has_more = False  # Whether to call `inflate` again, with no data, before giving more.

    def inflate(self, data: bytes) -> bytes:
        inflater = self._inflater
        text = inflater.decompress(inflater.unconsumed_tail + data, MAX_INFLATED_BYTES)
        self.has_more = len(text) == MAX_INFLATED_BYTES
        searched = max(len(self._partial) - 1, 0)
        self._partial += text
        if (position := self._partial.rfind(EVENT_END, searched)) < 0:
            return b""
        end = position + len(EVENT_END)
        events = bytes(self._partial[:end])
        del self._partial[:end]
        num_dropped = max(self._first_number - self.next_number, 0)
        num_events = events.count(EVENT_END)
        self.next_number += num_events
        return events.split(EVENT_END, min(num_dropped, num_events))[-1]
