"""Streams a background response's events from any one on, at any API server."""

import asyncio
import time

from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.api import access_log, wire
from stoker.api.context import ServingContext
from stoker.api.responses.background import describe_orphan
from stoker.api.responses.events import EventInflater, pack_last_event
from stoker.errors import NotFound, RequestError

READ_BYTES = 64 << 10
# Another API server's log is polled, and less often the longer it has been silent.
MIN_POLL_SECONDS = 0.01
MAX_POLL_SECONDS = 0.25


class _EventReader:
    """Reads a response's deflated events: from its log, and from the store once it has ended."""

    def __init__(self, context: ServingContext, response_id: str) -> None:
        self.is_finished = False
        self._store = context.responses
        self._response_id = response_id
        self._offset = 0
        self._log = context.background.find(response_id)
        if self._log is None:
            header = self._store.check(response_id, "response_id")
            if header.response_end == header.length:
                raise RequestError(
                    "Only a background response can be streamed again.",
                    "Get this one without stream, or create one with background true.",
                    param="stream",
                )

    def read(self) -> bytes:
        """The next bytes, if there are any yet. Raises NotFound if the response is gone."""
        data = self._read_log()
        if data is None:
            self._log = None
            data = self._read_stored()
        self._offset += len(data)
        return data

    def _read_log(self) -> bytes | None:
        log = self._log
        if log is None or log.has_mark("delete"):
            return None
        is_orphaned = log.is_orphaned  # Asked first, since an owner may write and then die.
        start = log.header.response_end + self._offset
        data = log.read(start, start + READ_BYTES)
        if data != b"" or not is_orphaned:
            return data
        num_events = log.num_events
        if self._store.has(self._response_id) or not (response := describe_orphan(log)):
            return None
        self.is_finished = True
        return pack_last_event(response, num_events)

    def _read_stored(self) -> bytes:
        header = self._store.check(self._response_id, "response_id")
        start = header.response_end + self._offset
        stop = min(start + READ_BYTES, header.length)
        self.is_finished = stop == header.length
        return self._store.read(self._response_id, "response_id", start, stop)


def stream_events(context: ServingContext, response_id: str, first_number: int) -> ASGIApp:
    """A reply that sends the events from this sequence number on, until the response ends."""
    reader = _EventReader(context, response_id)
    inflater = EventInflater(first_number)
    keep_alive_seconds = context.config.http.sse_keep_alive_seconds

    async def send_events(send: Send) -> None:
        last_read = last_sent = time.monotonic()
        while inflater.has_more or not reader.is_finished:
            data = b"" if inflater.has_more else reader.read()
            now = time.monotonic()
            events = b""
            if data or inflater.has_more:
                last_read = now
                events = inflater.inflate(data)
                await asyncio.sleep(0)  # A long replay must not delay other requests.
            else:
                seconds = min(max((now - last_read) / 4, MIN_POLL_SECONDS), MAX_POLL_SECONDS)
                await context.background.wait_for_change(response_id, seconds)
            if events or 0 < keep_alive_seconds < now - last_sent:
                last_sent = now
                body = events or wire.KEEP_ALIVE
                await send({"type": "http.response.body", "body": body, "more_body": True})

    async def reply(scope: Scope, receive: Receive, send: Send) -> None:
        record = access_log.current_record()
        record.response_id = response_id
        headers = list(wire.EVENT_STREAM_HEADERS)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = b""
        try:
            with context.engine.delay_drain():  # The response may run at another API server.
                await send_events(send)
        except NotFound as error:
            record.error = error
            last = _encode_error(error, max(inflater.next_number, first_number))
        await send({"type": "http.response.body", "body": last})

    return reply


def _encode_error(error: RequestError, sequence_number: int) -> bytes:
    """Encode the protocol's `error` event, with the key that makes the openai client raise."""
    event = {"type": "error", "code": "not_found", "message": str(error), "param": error.param}
    event |= wire.error_body(error)
    return wire.encode_named_event(event | {"sequence_number": sequence_number})
