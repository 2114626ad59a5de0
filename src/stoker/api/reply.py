"""What completions and chat completions share. Each says only what a choice looks like."""

import time
import uuid
from abc import abstractmethod
from typing import ClassVar

from msgspec import Raw
from starlette.datastructures import Headers

from stoker.api import wire
from stoker.api.fields import Generate, StreamOptions
from stoker.api.logprobs import LogprobWriter
from stoker.api.sender import Sender
from stoker.api.service import Service
from stoker.api.wire import Json
from stoker.engine.generation import Generation, Usage
from stoker.engine.request import Delta, Job
from stoker.errors import RequestError


class Reply(Sender):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: Generate, job: Job, headers: Headers) -> None:
        self._body, self._http = body, service.config.http
        as_ids = body.return_tokens_as_token_ids
        as_ids = self._http.tokens_as_ids if as_ids is None else as_ids
        self.logprobs = LogprobWriter(service.engine.tokenizer, as_ids)
        name = headers.get("x-request-id") or body.request_id or uuid.uuid4().hex
        self._id, self._created = f"{self.id_prefix}-{name}", int(time.time())
        super().__init__(service, job, self._id, body.stream)
        options, forced = body.stream_options or StreamOptions(), self._http.force_include_usage
        self._final_usage = options.include_usage or forced
        self._running_usage = forced or (self._final_usage and options.continuous_usage_stats)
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

    def completion_details(self) -> Json | None:
        return None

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

    async def whole(self, generation: Generation) -> bytes:
        for delta in await self.read_all(generation):
            self._unsent[delta.index].append(delta)

        def build() -> bytes:
            # One by one, so that only one choice is ever held as objects.
            choices = [Raw(wire.encode(self.whole_choice(d))) for d in self._unsent]
            whole = self._envelope(self.whole_object, choices)
            whole |= {
                "service_tier": None,
                "system_fingerprint": self.service.fingerprint,
                "usage": self._usage(generation.usage),
                "kv_transfer_params": None,
            }
            return wire.encode(whole | self.whole_extras(self._unsent[0][0]))

        return await self.format([delta for deltas in self._unsent for delta in deltas], build)

    def closing(self, usage: Usage) -> bytes:
        chunk = self._envelope(self.chunk_object, []) | {"usage": self._usage(usage)}
        return (wire.event(chunk) if self._final_usage else b"") + wire.DONE

    def failure(self, error: RequestError) -> bytes:
        return wire.event(wire.error_body(error)) + wire.DONE

    def events(self, deltas: list[Delta]) -> bytes:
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
                if self._running_usage:
                    sent = self._sent[index] if choice is choices[-1] else 0  # An opening has none.
                    chunk["usage"] = _counts(Usage(len(self.prompt_of(delta)), sent, 0))
                events.append(wire.event(chunk))
                first = False
            unsent.clear()
        return b"".join(events)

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
            "completion_tokens_details": self.completion_details(),
        }


def _counts(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.completion,
        "total_tokens": usage.prompt + usage.completion,
    }
