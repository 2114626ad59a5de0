"""Enforces the size limits and timeouts of an HTTP connection, which uvicorn leaves to a proxy."""

import asyncio
import time
from collections import deque
from http import HTTPStatus
from types import SimpleNamespace
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from stoker.api import access_log
from stoker.api.body import SMALL_BODY_BYTES
from stoker.api.wire import RETRY_AFTER_SECONDS, encode, error_body, out_of_files_error
from stoker.errors import HeadersTooLarge, MalformedRequest, RequestError, TimedOut, Unavailable

MAX_HEADER_BYTES = 64 << 10
HEADER_TIMEOUT_SECONDS = 10
BODY_TIMEOUT_SECONDS = 60
STALLED_READER_SECONDS = 120
MAX_PIPELINED = 128
OVERFLOW_KEY = "overflow"  # Set in the ASGI state of an overflow connection's requests.


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 protocol, with limits on headers, pipelining and slow clients."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.lost = asyncio.Event()
        self.last_used = time.monotonic()  # When it was accepted, or its last reply ended.
        self._may_keep_alive = OVERFLOW_KEY not in self.app_state
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._waiting_since = time.monotonic()
        self._header_bytes: int | None = 0  # None while a body is arriving.
        self._is_lingering = False
        self._receive_timer: asyncio.TimerHandle | None = None
        self._stalled_reader_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_deadline(HEADER_TIMEOUT_SECONDS, "headers")

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._receive_timer, self._stalled_reader_timer):
            if timer:
                timer.cancel()
        # uvicorn notifies only the last request, but with pipelining an earlier one is running.
        for cycle in self._unanswered:
            cycle.disconnected = True
            cycle.message_event.set()
        self.lost.set()
        super().connection_lost(exc)

    def evict(self) -> None:
        """Close the connection at once to free its descriptor, with a 503 if no reply has begun."""
        if not self.transport.is_closing() and not (self.cycle and self.cycle.response_started):
            self._write_error(out_of_files_error())
        self.transport.abort()

    def end_keep_alive(self) -> None:
        """Close after the next reply whose headers can still say so, which no client can miss."""
        self._may_keep_alive = False
        if self.cycle and not self.cycle.response_started:
            self._close_after_reply()

    def data_received(self, data: bytes) -> None:
        if self._receive_timer is None:
            self._set_deadline(HEADER_TIMEOUT_SECONDS, "headers")
        # The parser buffers an unfinished header out of sight, so count the bytes that it is fed.
        while data and self._header_bytes is not None and not self.transport.is_closing():
            room = MAX_HEADER_BYTES - self._header_bytes
            if not room:
                limit = f"{MAX_HEADER_BYTES >> 10} KiB"
                self._refuse(HeadersTooLarge(f"The headers are larger than the limit of {limit}."))
                return
            piece, data = data[:room], data[room:]
            self._header_bytes += len(piece)
            super().data_received(piece)
        if data and not self.transport.is_closing():
            super().data_received(data)

    def on_headers_complete(self) -> None:
        self.scope["state"][access_log.RECORD_KEY] = self._access_record = access_log.AccessRecord()
        super().on_headers_complete()
        self._header_bytes = None
        self._set_deadline(BODY_TIMEOUT_SECONDS, "body")
        self._unanswered.append(self.cycle)
        if not (self._may_keep_alive and self.cycle.keep_alive):
            self._close_after_reply()
        if len(self._unanswered) > MAX_PIPELINED:
            self.transport.abort()

    def on_message_complete(self) -> None:
        if self._is_lingering:
            self.transport.close()
            return
        self._header_bytes = 0
        # After an early refusal, uvicorn no longer times the connection out.
        self._set_deadline(
            HEADER_TIMEOUT_SECONDS if self.cycle.response_complete else None, "next request"
        )
        super().on_message_complete()
        if self.pipeline and len(self.cycle.body) <= SMALL_BODY_BYTES:
            self.flow.resume_reading()  # Otherwise a disconnect would go unnoticed.

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        self.last_used = time.monotonic()
        super().on_response_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(MalformedRequest("The request is not valid HTTP/1.1."))

    def pause_writing(self) -> None:
        self._stalled_reader_timer = self.loop.call_later(
            STALLED_READER_SECONDS, self.transport.abort
        )
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._stalled_reader_timer:
            self._stalled_reader_timer.cancel()
        super().resume_writing()

    def _close_after_reply(self) -> None:
        self.cycle.keep_alive = False
        # uvicorn closes the transport after the reply. This stand-in lingers instead.
        lingering = SimpleNamespace(
            write=self.transport.write, is_closing=self.transport.is_closing, close=self._linger
        )
        self.cycle.transport = cast(asyncio.Transport, lingering)

    def _linger(self) -> None:
        """Close once the body has arrived. Unread data would cause a reset, and lose the reply."""
        body_is_arriving = self._header_bytes is None and not self.transport.is_closing()
        self._is_lingering = body_is_arriving and self.cycle.response_complete
        if not self._is_lingering:
            self.transport.close()
        elif self.transport.can_write_eof():
            self.transport.write_eof()

    def _set_deadline(self, seconds: float | None, part: str) -> None:
        """Give the client `seconds` to send `part` of a request. None removes the deadline."""
        if self._receive_timer:
            self._receive_timer.cancel()
        self._receive_timer = None
        if seconds:
            self._waiting_since = time.monotonic()
            self._receive_timer = self.loop.call_later(seconds, self._time_out, seconds, part)

    def _time_out(self, seconds: float, part: str) -> None:
        if part != "body" and self.cycle and not self.cycle.response_complete:
            # Stray bytes must not end the reply that is being sent.
            self._set_deadline(seconds, part)
        elif self._header_bytes == 0 or (part == "body" and self.cycle.response_started):
            self.transport.close()
        else:
            self._refuse(TimedOut(f"The request's {part} did not arrive within {seconds} s."))

    def _refuse(self, error: RequestError) -> None:
        """Log and send an error for a request that is malformed or late, and close."""
        if self._is_lingering:  # The reply has already been sent.
            self.transport.close()
            return
        if self._header_bytes is None:  # A route is reading the body, and logs the request.
            self._access_record.error = error
        else:
            client = self.client[0] if self.client else "-"
            seconds = time.monotonic() - self._waiting_since
            record = access_log.AccessRecord(error=error)
            access_log.write_line(str(client), "-", "-", error.status, seconds, record)
        self._write_error(error)
        self.transport.close()

    def _write_error(self, error: RequestError) -> None:
        body = encode(error_body(error))
        status = HTTPStatus(error.status)
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
        if isinstance(error, Unavailable):
            head += f"retry-after: {RETRY_AFTER_SECONDS}\r\n"
        head += f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        self.transport.write(head.encode() + body)
