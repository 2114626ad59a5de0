"""The parser of server-sent events."""

import pytest

from stoker.bench.sse import Event, EventParser

STREAM = (
    "\ufeffdata: é€\u2028x\n\n: heartbeat\n\nid: 7\ndata:a\n: inside\ndata: b\n\n"
    "event: error\ndata: boom\n\ndata: [DONE]"
)
EVENTS = [Event("", "é€\u2028x"), Event("", "a\nb"), Event("error", "boom"), Event("", "[DONE]")]


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_events_do_not_depend_on_where_the_stream_is_cut(line_end: str) -> None:
    data = STREAM.replace("\n", line_end).encode()
    cuts = [[data[:at], data[at:]] for at in range(len(data) + 1)]

    for pieces in [*cuts, [bytes([byte]) for byte in data]]:
        parser = EventParser()
        events = [event for piece in pieces for event in parser.feed(piece)]
        assert events + parser.close() == EVENTS


def test_an_event_is_given_as_soon_as_it_is_whole() -> None:
    assert EventParser().feed(b"data: 1\r\n\r") == [Event("", "1")]
