"""Sending a generation, whole or as a stream. A protocol says only what a choice looks like."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import ClassVar

from msgspec import Raw
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stoker import __version__
from stoker.api import wire
from stoker.api.fields import Generate, StreamOptions
from stoker.api.logprobs import LogprobWriter
from stoker.api.request_log import RequestLog
from stoker.api.service import Service
from stoker.api.wire import Json
from stoker.engine.admission import MAX_LOGPROBS
from stoker.engine.generation import Generation, Usage
from stoker.engine.request import Delta, Job
from stoker.errors import RequestError

# Formatting more tokens than this at once would be felt by the other streams.
INLINE_TOKENS = 256


class Reply(ABC):
    """An ASGI response that runs an admitted job."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: Generate, job: Job, headers: Headers) -> None:
        self.service, self.job = service, job
        self._body, self._http = body, service.config.http
        as_ids = body.return_tokens_as_token_ids
        as_ids = self._http.tokens_as_ids if as_ids is None else as_ids
        self.logprobs = LogprobWriter(service.engine.tokenizer, as_ids)
        name = headers.get("x-request-id") or body.request_id or uuid.uuid4().hex
        self._id, self._created = f"{self.id_prefix}-{name}", int(time.time())
        self._log = RequestLog(service.config.log, self._id)
        count = len(job.prompts) * job.options.n
        self._unsent: list[list[Delta]] = [[] for _ in range(count)]
        self._sent = [0] * count  # Tokens.

    @abstractmethod
    def whole_choice(self, deltas: list[Delta]) -> Json: ...

    @abstractmethod
    def chunk_choices(self, deltas: list[Delta], first: bool) -> list[Json]:
        """One for each chunk that these deltas of one choice make."""

    def whole_extras(self, first: Delta) -> Json:
        return {}

    def chunk_extras(self, first: bool) -> Json:
        return {}

    def prompt_of(self, delta: Delta) -> list[int]:
        return self.job.prompts[delta.index // self.job.options.n]

    def token_ids(self, deltas: list[Delta]) -> list[int] | None:
        if not self._body.return_token_ids and self.service.engine.tokenizer:
            return None
        return [delta.token for delta in deltas if delta.token is not None]

    def prompt_logprobs(self, first: Delta) -> list[Json | None] | None:
        if self._body.prompt_logprobs is None or first.prompt_logprobs is None:
            return None
        return self.logprobs.prompt(self.prompt_of(first), first.prompt_logprobs)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._log.request(self.job)
        with self.service.engine.start(self.job) as generation:
            if self._body.stream:
                await wire.while_connected(self._stream(generation, send), receive)
            else:
                body = await wire.while_connected(self._whole(generation), receive)
                await Response(body, media_type="application/json")(scope, receive, send)

    async def _whole(self, generation: Generation) -> bytes:
        held = 0
        while not generation.finished:
            for delta in await self._read(generation):
                self._unsent[delta.index].append(delta)
                held += 1 + len(delta.logprobs.ids) if delta.logprobs else 0
            if held > MAX_LOGPROBS:
                raise RequestError(
                    f"The reply has more than {MAX_LOGPROBS:,} logprobs.",
                    "Ask for fewer, or stream it.",
                    param="logprobs",
                )

        def build() -> bytes:
            # One by one, so that only one choice is ever held as objects.
            choices = [Raw(wire.encode(self.whole_choice(d))) for d in self._unsent]
            whole = self._envelope(self.whole_object, choices)
            whole |= {
                "service_tier": None,
                "system_fingerprint": f"stoker-{__version__}",
                "usage": self._usage(generation.usage),
                "kv_transfer_params": None,
            }
            return wire.encode(whole | self.whole_extras(self._unsent[0][0]))

        return await self._format([delta for deltas in self._unsent for delta in deltas], build)

    async def _stream(self, generation: Generation, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        options = self._body.stream_options or StreamOptions()
        usage = options.include_usage or self._http.force_include_usage
        running = self._http.force_include_usage or (usage and options.continuous_usage_stats)
        headers = list(wire.EVENT_STREAM_HEADERS)
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = b""
        try:
            while not generation.finished:
                deltas = await self._read(generation, self._http.heartbeat_seconds)
                events = await self._format(deltas, partial(self._events, deltas, bool(running)))
                await write(events if deltas else wire.HEARTBEAT)
            if usage:
                chunk = self._envelope(self.chunk_object, [])
                last = wire.event(chunk | {"usage": self._usage(generation.usage)})
        except Exception as error:
            last = wire.event(wire.error_body(wire.as_request_error(error)))
        await write(last + wire.DONE, more=False)

    def _events(self, deltas: list[Delta], running_usage: bool) -> bytes:
        """Chunks depend on the tokens alone, and not on how many happened to arrive together."""
        interval = self._body.stream_interval or self._http.stream_interval
        events = []
        for delta in deltas:
            index, unsent = delta.index, self._unsent[delta.index]
            unsent.append(delta)
            first = not self._sent[index]
            if not (first or delta.finish_reason or len(unsent) >= interval):
                continue
            self._sent[index] += sum(each.token is not None for each in unsent)
            choices = self.chunk_choices(unsent, first)
            for choice in choices:
                chunk = self._envelope(self.chunk_object, [choice]) | self.chunk_extras(first)
                if running_usage:
                    sent = self._sent[index] if choice is choices[-1] else 0  # An opening has none.
                    chunk["usage"] = _counts(Usage(len(self.prompt_of(delta)), sent, 0))
                events.append(wire.event(chunk))
                first = False
            unsent.clear()
        return b"".join(events)

    async def _format(self, deltas: list[Delta], work: Callable[[], bytes]) -> bytes:
        tokens = sum(1 + len(delta.prompt_logprobs or ()) for delta in deltas)
        return await self.service.engine.off_loop(work) if tokens > INLINE_TOKENS else work()

    async def _read(self, generation: Generation, timeout: float | None = None) -> list[Delta]:
        deltas = await generation.read(timeout)
        self._log.outputs(deltas)
        return deltas

    def _envelope(self, kind: str, choices: list[Json] | list[Raw]) -> Json:
        return {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": self.service.config.served_names[0],
            "choices": choices,
        }

    def _usage(self, usage: Usage) -> Json:
        details = {"cached_tokens": usage.cached} if self._http.prompt_tokens_details else None
        return _counts(usage) | {
            "prompt_tokens_details": details,
            "completion_tokens_details": None,
        }


def _counts(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
    }
