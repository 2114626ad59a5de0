"""Writes the parts of a reply that completions and chat completions share."""

import time
import uuid
from abc import abstractmethod
from typing import ClassVar

from msgspec import Raw
from starlette.datastructures import Headers

from stoker.api import wire
from stoker.api.context import ServingContext
from stoker.api.openai.fields import GenerateFields, StreamOptions
from stoker.api.openai.logprobs import LogprobWriter
from stoker.api.streaming.engine_response import EngineResponse
from stoker.api.wire import Json
from stoker.engine.request import ChoiceDelta, ProcessedRequest
from stoker.engine.request_stream import RequestStream, Usage
from stoker.errors import RequestError


class ResponseWriter(EngineResponse):
    """Writes an OpenAI-style reply with choices and usage. A subclass writes each choice."""

    id_prefix: ClassVar[str]
    body_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        context: ServingContext,
        body: GenerateFields,
        request: ProcessedRequest,
        headers: Headers,
    ) -> None:
        self._body = body
        self._http = context.config.http
        as_ids = body.return_tokens_as_token_ids
        as_ids = self._http.return_tokens_as_token_ids if as_ids is None else as_ids
        self.logprob_writer = LogprobWriter(context.engine.tokenizer, as_ids)
        request_id = headers.get("x-request-id") or body.request_id or uuid.uuid4().hex
        super().__init__(context, request, f"{self.id_prefix}-{request_id}", body.stream)
        self._created = int(time.time())
        options = body.stream_options or StreamOptions()
        forced = self._http.enable_force_include_usage
        self._sends_final_usage = options.include_usage or forced
        self._sends_running_usage = forced or (
            self._sends_final_usage and options.continuous_usage_stats
        )
        num_choices = request.num_choices
        self._unsent: list[list[ChoiceDelta]] = [[] for _ in range(num_choices)]
        self._sent_tokens = [0] * num_choices

    @abstractmethod
    def body_choice(self, deltas: list[ChoiceDelta]) -> Json:
        """Write one choice of a non-streamed reply, from all of its deltas."""

    @abstractmethod
    def chunk_choices(self, deltas: list[ChoiceDelta], first: bool) -> list[Json]:
        """Write the choice of each stream chunk that these deltas of one choice make."""

    def body_extras(self, first: ChoiceDelta) -> Json:
        """Return further top-level fields of a non-streamed reply."""
        return {}

    def chunk_extras(self, first: bool) -> Json:
        """Return further top-level fields of a stream chunk."""
        return {}

    def completion_details(self) -> Json | None:
        """Return the usage's `completion_tokens_details`."""
        return None

    def prompt_of(self, delta: ChoiceDelta) -> list[int]:
        return self.request.prompts[delta.index // self.request.n]

    def token_ids(self, deltas: list[ChoiceDelta]) -> list[int] | None:
        """Return the token ids if the client asked for them, or if there is no tokenizer."""
        if not self._body.return_token_ids and self.context.engine.tokenizer:
            return None
        return [delta.token for delta in deltas if delta.token is not None]

    def prompt_logprobs(self, first: ChoiceDelta) -> list[Json | None] | None:
        if self._body.prompt_logprobs is None or first.prompt_logprobs is None:
            return None
        return self.logprob_writer.format_prompt(self.prompt_of(first), first.prompt_logprobs)

    def encode_choice(self, deltas: list[ChoiceDelta]) -> Raw:
        return Raw(wire.encode(self.body_choice(deltas) | self.weight_version_fields(deltas[-1])))

    async def build_body(self, generation: RequestStream) -> bytes:
        for delta in await self.read_all(generation):
            self._unsent[delta.index].append(delta)

        def build() -> bytes:
            # Each choice is encoded in turn, so that only one is ever held as Python objects.
            choices = list(map(self.encode_choice, self._unsent))
            body = self._envelope(self.body_object, choices)
            body |= {
                "service_tier": None,
                "system_fingerprint": self.fingerprint,
                "usage": self._usage(generation.usage),
                "kv_transfer_params": None,
            }
            body |= self.kv_transfer_fields() | self.context.label_reply(generation.weight_version)
            return wire.encode(body | self.body_extras(self._unsent[0][0]))

        return await self.run_formatter(
            [delta for deltas in self._unsent for delta in deltas], build
        )

    def stream_end(self, usage: Usage) -> bytes:
        if not self._sends_final_usage:
            return wire.DONE
        chunk = self._envelope(self.chunk_object, []) | {"usage": self._usage(usage)}
        return wire.encode_event(chunk) + wire.DONE

    def stream_error(self, error: RequestError) -> bytes:
        return wire.encode_event(wire.error_body(error)) + wire.DONE

    def stream_deltas(self, deltas: list[ChoiceDelta]) -> bytes:
        """Encode stream chunks. They depend only on the tokens, not on how they were batched."""
        interval = self._body.stream_interval or self._http.stream_interval
        events = []
        for delta in deltas:
            index = delta.index
            unsent = self._unsent[index]
            unsent.append(delta)
            first = not self._sent_tokens[index]
            if not (first or delta.finish_reason or len(unsent) >= interval):
                continue
            self._sent_tokens[index] += sum(each.token is not None for each in unsent)
            choices = self.chunk_choices(unsent, first)
            choices[-1] |= self.weight_version_fields(delta)
            for choice in choices:
                chunk = self._envelope(self.chunk_object, [choice]) | self.chunk_extras(first)
                if self._sends_running_usage:
                    # The chunk that only announces the role has no tokens.
                    sent = self._sent_tokens[index] if choice is choices[-1] else 0
                    chunk["usage"] = _token_counts(Usage(len(self.prompt_of(delta)), sent, 0))
                events.append(wire.encode_event(chunk))
                first = False
            unsent.clear()
        return b"".join(events)

    def _envelope(self, kind: str, choices: list[Json] | list[Raw]) -> Json:
        return {
            "id": self.response_id,
            "object": kind,
            "created": self._created,
            "model": self.model_name,
            "choices": choices,
        }

    def _usage(self, usage: Usage) -> Json:
        details = (
            {"cached_tokens": usage.cached_tokens}
            if self._http.enable_prompt_tokens_details
            else None
        )
        return _token_counts(usage) | {
            "prompt_tokens_details": details,
            "completion_tokens_details": self.completion_details(),
        }


def _token_counts(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
