"""Runs a processed request on the engine, and sends its output as one body or as a stream."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker.api import access_log, wire
from stoker.api.context import ServingContext
from stoker.api.request_log import RequestLog
from stoker.engine.fingerprint import with_adapter
from stoker.engine.input_processor import MAX_LOGPROBS
from stoker.engine.request import ChoiceDelta, ProcessedRequest
from stoker.engine.request_stream import RequestStream, Usage
from stoker.errors import RequestError

# Formatting more tokens than this on the event loop would delay the other streams.
MAX_INLINE_TOKENS = 256


class EngineResponse(ABC):
    """An ASGI response that generates its content. Cancelling it aborts the request.

    Each protocol subclasses it to turn the engine's deltas into bytes.
    """

    def __init__(
        self, context: ServingContext, request: ProcessedRequest, response_id: str, stream: bool
    ) -> None:
        self.context = context
        self.request = request
        self.response_id = response_id
        adapter = request.adapter
        self.model_name = adapter.name if adapter else context.config.served_model_names[0]
        self._should_stream = stream
        self._log = RequestLog(context.config.log, response_id)

    @property
    def fingerprint(self) -> str:
        """The reply's `system_fingerprint`, which covers its adapter's content."""
        fingerprint, adapter = self.context.fingerprint, self.request.adapter
        return with_adapter(fingerprint, adapter.digest) if adapter else fingerprint

    @abstractmethod
    async def build_body(self, generation: RequestStream) -> bytes:
        """Read all of the output, and return the JSON body of a non-streamed reply."""

    def stream_start(self) -> bytes:
        """Return the events that a stream sends before its first token."""
        return b""

    @abstractmethod
    def stream_deltas(self, deltas: list[ChoiceDelta]) -> bytes:
        """Return the events for these deltas, if any. It may be called off the event loop."""

    def keep_alive(self) -> bytes:
        """Return the SSE keep-alive that a silent stream sends."""
        return wire.KEEP_ALIVE

    @abstractmethod
    def stream_end(self, usage: Usage) -> bytes:
        """Return the events that end a stream that succeeded."""

    @abstractmethod
    def stream_error(self, error: RequestError) -> bytes:
        """Return the events that end a stream that failed after its headers were sent."""

    def kv_transfer_fields(self) -> wire.Json:
        """What a prefill server adds to a non-streamed reply, for a router to pass on."""
        make_params = self.request.make_kv_transfer_params
        return {"kv_transfer_params": make_params()} if make_params else {}

    def weight_version_fields(self, last: ChoiceDelta) -> wire.Json:
        """Which weights made a finished choice. Only in development mode can they change."""
        if not (last.weight_versions and self.context.config.http.dev_mode):
            return {}
        spans = last.weight_versions
        return {"weight_version": spans[-1].version, "weight_versions": spans}

    async def read_all(self, generation: RequestStream) -> list[ChoiceDelta]:
        """Collect all deltas, up to a limit on the logprobs that are held in memory."""
        deltas = []
        num_logprobs = 0
        while not generation.is_finished:
            for delta in await self._read(generation):
                deltas.append(delta)
                if delta.logprobs:
                    num_logprobs += 1 + len(delta.logprobs.top_token_ids)
            if num_logprobs > MAX_LOGPROBS:
                raise RequestError(
                    f"The reply has more than {MAX_LOGPROBS:,} logprobs.",
                    "Ask for fewer, or stream it.",
                    param="logprobs",
                )
        return deltas

    async def run_formatter(self, deltas: list[ChoiceDelta], work: Callable[[], bytes]) -> bytes:
        """Run `work`, which formats these deltas. If they are many, it runs off the event loop."""
        tokens = sum(1 + len(delta.prompt_logprobs or ()) for delta in deltas)
        return (
            await self.context.engine.run_in_thread(work) if tokens > MAX_INLINE_TOKENS else work()
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = access_log.current_record()
        record.response_id = self.response_id
        self._log.log_request(self.request)
        if self._log.shows_prompts:
            engine = self.context.engine
            await engine.run_in_thread(
                lambda: self._log.log_prompts(self.request.prompts, engine.tokenizer)
            )
        with self.context.engine.add_request(self.request) as generation:
            try:
                if self._should_stream:
                    await self._stream(generation, send)
                else:
                    body = await self.build_body(generation)
                    await Response(body, media_type="application/json")(scope, receive, send)
            finally:
                record.usage = generation.usage

    async def _stream(self, generation: RequestStream, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        if self.context.config.limits.max_queue_seconds:
            await generation.wait_started()  # Until the headers are sent, a 503 can be the status.
        headers = list(wire.EVENT_STREAM_HEADERS)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            if first := self.stream_start():
                await write(first)
            while not generation.is_finished:
                await write(await self._next_chunk(generation))
            last = self.stream_end(generation.usage)
        except Exception as error:
            request_error = access_log.current_record().error = wire.as_request_error(error)
            wire.release_frames(error)
            last = self.stream_error(request_error)
        await write(last, more=False)

    async def _next_chunk(self, generation: RequestStream) -> bytes:
        """Wait for the next bytes of a stream, or return a keep-alive when one is due.

        Tokens whose text is held back or hidden send nothing, so they do not restart the interval.
        """
        timeout = self.context.config.http.sse_keep_alive_seconds or None
        deadline = time.monotonic() + (timeout or 0)
        while deltas := await self._read(generation, timeout):
            data = await self.run_formatter(deltas, partial(self.stream_deltas, deltas))
            if data or generation.is_finished:
                return data
            if timeout and (timeout := deadline - time.monotonic()) <= 0:
                break
        return self.keep_alive()

    async def _read(
        self, generation: RequestStream, timeout: float | None = None
    ) -> list[ChoiceDelta]:
        deltas = await generation.read(timeout)
        self._log.log_outputs(deltas)
        return deltas
