"""Limits on one HTTP connection, which uvicorn leaves to a proxy."""

import asyncio
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from stoker.api.wire import encode, error_body
from stoker.errors import HeadersTooLarge, RequestError, TimedOut

MAX_HEADER_BYTES = 64 << 10
HEADER_SECONDS = 10
BODY_SECONDS = 60
STALLED_READER_SECONDS = 120


class Connection(HttpToolsProtocol):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._header_bytes: int | None = 0  # None while a body is arriving.
        self._sending: asyncio.TimerHandle | None = None
        self._reading: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._allow(HEADER_SECONDS, "headers")

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._sending, self._reading):
            if timer:
                timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._sending is None:
            self._allow(HEADER_SECONDS, "headers")
        # The parser keeps an unfinished header to itself, so count what it is given.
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
        self._header_bytes = None
        self._allow(BODY_SECONDS, "body")
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        # After an early refusal, uvicorn no longer times the connection out.
        self._allow(HEADER_SECONDS if self.cycle.response_complete else None, "next request")
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._reading = self.loop.call_later(STALLED_READER_SECONDS, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._reading:
            self._reading.cancel()
        super().resume_writing()

    def _allow(self, seconds: float | None, part: str) -> None:
        if self._sending:
            self._sending.cancel()
        self._sending = None
        if seconds:
            self._sending = self.loop.call_later(seconds, self._time_out, seconds, part)

    def _time_out(self, seconds: float, part: str) -> None:
        if part != "body" and self.cycle and not self.cycle.response_complete:
            self._allow(seconds, part)  # Stray bytes must not end the reply that is being sent.
        elif self._header_bytes == 0 or (part == "body" and self.cycle.response_started):
            self.transport.close()
        else:
            self._refuse(TimedOut(f"The request's {part} did not arrive within {seconds} s."))

    def _refuse(self, error: RequestError) -> None:
        body, status = encode(error_body(error)), HTTPStatus(error.status)
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\n"
        head += f"content-length: {len(body)}\r\nconnection: close\r\n\r\n"
        self.transport.write(head.encode() + body)
        self.transport.close()
