"""Runs a background response in a task of its own, which writes its events to a log."""

import asyncio
import logging
from collections.abc import Callable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.api import wire
from stoker.api.context import ServingContext
from stoker.api.responses.background import Job, failure_fields
from stoker.api.responses.events import EVENT_END, EventDeflater, pack_events
from stoker.api.responses.resume import stream_events
from stoker.api.responses.writer import ResponsesWriter
from stoker.api.wire import Json
from stoker.engine.request_stream import RequestStream, Usage
from stoker.logs import escape_control_chars

log = logging.getLogger("stoker.access")

MAX_INLINE_BYTES = 256 << 10  # Deflating more on the event loop would delay the other streams.

_STARTED = "stoker.background.started"  # The type of the one message that a writer sends.


class BackgroundWriter(ResponsesWriter):
    """Writes a response's events to its log, so that no reader can pause or end it.

    Run it through `run_detached`.
    """

    _job: Job
    _queued: Json

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        assert self._input_lines is not None
        self._queued = self._response("queued")
        events = [{"type": kind, "response": self._queued} for kind in ("created", "queued")]
        packed = pack_events(self.encode_events(events))
        self._job = self.context.background.start(self._queued, self._input_lines, packed)
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.context.background.close(self._job)

    def keep_alive(self) -> bytes:
        """Return no event, since each reader sends keep-alives of its own."""
        return b""

    async def _stream(self, generation: RequestStream, send: Send) -> None:
        await send({"type": _STARTED, "response": self._queued})
        try:
            await self._write_events(generation)
            response = self._finished_response(generation.usage)
        except asyncio.CancelledError:
            if not self._job.is_stopping:
                raise
            response = self._unfinished_response("cancelled")
        except Exception as error:
            response = self._unfinished_response("failed")
            response |= failure_fields(wire.as_request_error(error))
            wire.release_frames(error)
        if self._job.log.has_mark("cancel"):  # Whoever left the mark may already have said so.
            response |= {"status": "cancelled", "error": None, "incomplete_details": None}
        response["usage"] = self._format_usage(generation.usage)
        self._log_end(self.context.background.finish(self._job, response), generation.usage)

    async def _write_events(self, generation: RequestStream) -> None:
        deflater = EventDeflater()
        # This is logged along with the first output, which ends the status `queued`.
        events = super().keep_alive()
        while not generation.is_finished:
            if chunk := await self._next_chunk(generation):
                events += chunk
                deflated = await self._deflate(deflater.deflate, events)
                self.context.background.append(self._job, deflated, events.count(EVENT_END))
                events = b""

    async def _deflate(self, deflate: Callable[[bytes], bytes], events: bytes) -> bytes:
        if len(events) > MAX_INLINE_BYTES:
            return await self.context.engine.run_in_thread(lambda: deflate(events))
        return deflate(events)

    def _log_end(self, response: Json, usage: Usage) -> None:
        """Log the outcome, since the request's own line may have been written long before."""
        reason = f": {response['error']['message']}" if response["error"] else ""
        log.info(
            "%s ended in the background as %s, %d prompt and %d completion tokens%s",
            self.response_id,
            response["status"],
            usage.prompt_tokens,
            usage.completion_tokens,
            escape_control_chars(reason),
            extra={"fields": {"request_id": self.response_id}},
        )


def run_detached(context: ServingContext, generate: ASGIApp, stream: bool) -> ASGIApp:
    """A reply that starts `generate`, which runs a `BackgroundWriter`, and does not wait for it.

    Until the engine admits the request, its errors are the reply's, and a disconnect cancels it.
    """

    async def reply(scope: Scope, receive: Receive, send: Send) -> None:
        started: asyncio.Future[Json] = asyncio.get_running_loop().create_future()

        async def never_disconnect() -> Message:
            return await asyncio.Future()

        async def on_started(message: Message) -> None:
            if not started.cancelled():
                started.set_result(message["response"])

        async def run() -> None:
            try:
                await generate(scope, never_disconnect, on_started)
            except Exception as error:
                if started.done():
                    wire.as_request_error(error)  # It logs an unexpected one.
                else:
                    started.set_exception(error)

        task = asyncio.create_task(run())
        try:
            response = await started
        except asyncio.CancelledError:
            task.cancel()
            raise
        if stream:
            await stream_events(context, response["id"], first_number=0)(scope, receive, send)
        else:
            await wire.json_response(response)(scope, receive, send)

    return reply
