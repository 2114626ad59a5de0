"""Running an admitted job, and sending it whole or as a stream. A protocol gives the bytes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker.api import access_log, wire
from stoker.api.request_log import RequestLog
from stoker.api.service import Service
from stoker.engine.admission import MAX_LOGPROBS
from stoker.engine.generation import Generation, Usage
from stoker.engine.request import Delta, Job
from stoker.errors import RequestError

# Formatting more tokens than this at once would be felt by the other streams.
INLINE_TOKENS = 256


class Sender(ABC):
    """An ASGI response. Cancelling it aborts the job."""

    def __init__(self, service: Service, job: Job, name: str, stream: bool) -> None:
        self.service, self.job, self._streamed = service, job, stream
        self._name, self._log = name, RequestLog(service.config.log, name)

    @abstractmethod
    async def whole(self, generation: Generation) -> bytes:
        """The JSON of a reply that is not streamed."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, deltas: list[Delta]) -> bytes:
        """What these deltas add to the stream, which may be nothing. May run off the event loop."""

    def heartbeat(self) -> bytes:
        return wire.HEARTBEAT

    @abstractmethod
    def closing(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def failure(self, error: RequestError) -> bytes:
        """The end of a stream that went wrong after its headers were sent."""

    async def read_all(self, generation: Generation) -> list[Delta]:
        deltas, held = [], 0
        while not generation.finished:
            for delta in await self._read(generation):
                deltas.append(delta)
                held += 1 + len(delta.logprobs.ids) if delta.logprobs else 0
            if held > MAX_LOGPROBS:
                raise RequestError(
                    f"The reply has more than {MAX_LOGPROBS:,} logprobs.",
                    "Ask for fewer, or stream it.",
                    param="logprobs",
                )
        return deltas

    async def format(self, deltas: list[Delta], work: Callable[[], bytes]) -> bytes:
        """Do the work that these deltas need, off the event loop if they are many."""
        tokens = sum(1 + len(delta.prompt_logprobs or ()) for delta in deltas)
        return await self.service.engine.off_loop(work) if tokens > INLINE_TOKENS else work()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = access_log.outcome()
        outcome.reply_id = self._name
        self._log.request(self.job)
        if self._log.shows_prompts:
            engine = self.service.engine
            await engine.off_loop(lambda: self._log.prompts(self.job, engine.tokenizer))
        with self.service.engine.start(self.job) as generation:
            try:
                if self._streamed:
                    await self._stream(generation, send)
                else:
                    body = await self.whole(generation)
                    await Response(body, media_type="application/json")(scope, receive, send)
            finally:
                outcome.usage = generation.usage

    async def _stream(self, generation: Generation, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        headers = list(wire.EVENT_STREAM_HEADERS)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            if opening := self.opening():
                await write(opening)
            while not generation.finished:
                await write(await self._next(generation))
            last = self.closing(generation.usage)
        except Exception as error:
            known = access_log.outcome().error = wire.as_request_error(error)
            wire.release_frames(error)
            last = self.failure(known)
        await write(last, more=False)

    async def _next(self, generation: Generation) -> bytes:
        """Tokens that are held back or hidden leave a stream as silent as no tokens do."""
        patience = self.service.config.http.heartbeat_seconds or None
        due = time.monotonic() + (patience or 0)
        while deltas := await self._read(generation, patience):
            data = await self.format(deltas, partial(self.events, deltas))
            if data or generation.finished:
                return data
            if patience and (patience := due - time.monotonic()) <= 0:
                break
        return self.heartbeat()

    async def _read(self, generation: Generation, timeout: float | None = None) -> list[Delta]:
        deltas = await generation.read(timeout)
        self._log.outputs(deltas)
        return deltas
