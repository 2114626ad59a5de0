"""One benchmark request: what is sent, how it is timed, and its result."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from stoker.bench.client import ApiClient, ApiError, Chunk, PoolingReply, describe_timeout

MAX_ERROR_CHARS = 300


@dataclass(frozen=True)
class SampleRequest:
    """A request of a dataset: a prompt, and how many tokens to generate for it."""

    prompt: str | list[int] | tuple[str, ...]  # A tuple is a batch for a pooling model.
    prompt_len: int  # In tokens, by the benchmark's own tokenizer.
    max_tokens: int
    model: str | None = None  # A LoRA adapter. None: the benchmark's model.
    query: str | None = None  # If set, the prompts are documents to rank for it.

    @property
    def num_inputs(self) -> int:
        return len(self.prompt) if isinstance(self.prompt, tuple) else 1


@dataclass
class RequestResult:
    """The timings and output of one request. Times are seconds on the `perf_counter` clock."""

    request: SampleRequest
    start_time: float
    queue_time: float = 0.0  # Spent waiting under --max-concurrency, before `start_time`.
    chunk_times: list[float] = field(default_factory=list)
    text_deltas: list[str] = field(default_factory=list)
    reported_input_tokens: int | None = None
    output_tokens: int | None = None  # None until the server reports them or we count them.
    error: str = ""

    @property
    def text(self) -> str:
        return "".join(self.text_deltas)

    @property
    def input_tokens(self) -> int:
        return self.reported_input_tokens or self.request.prompt_len

    @property
    def output_len(self) -> int:
        """The output tokens that count towards throughput: none if the request failed."""
        if self.error:
            return 0
        return self.output_tokens or 0

    @property
    def ttft(self) -> float:
        """Time to first token."""
        return self.chunk_times[0] - self.start_time if self.chunk_times else 0.0

    @property
    def latency(self) -> float:
        """End-to-end latency."""
        return self.chunk_times[-1] - self.start_time if self.chunk_times else 0.0

    @property
    def itls(self) -> list[float]:
        """Inter-token latencies: the times between chunks."""
        return [later - earlier for earlier, later in pairwise(self.chunk_times)]

    @property
    def tpot(self) -> float:
        """Time per output token, not counting the first."""
        return (self.latency - self.ttft) / (self.output_len - 1) if self.output_len > 1 else 0.0

    def add_chunk(self, chunk: Chunk) -> None:
        """Record a chunk. Raises ApiError if the server says that the request failed."""
        if chunk.finish_reason in ("abort", "error"):
            raise ApiError(
                f"The server ended the request with finish_reason {chunk.finish_reason}."
            )
        if chunk.has_choice:
            self.chunk_times.append(chunk.arrival_time)
        if chunk.reasoning:
            self.text_deltas.append(chunk.reasoning)
        if chunk.content:
            self.text_deltas.append(chunk.content)
        # Usage may come in a chunk of its own, in the last chunk, or in all of them.
        if chunk.usage:
            self.reported_input_tokens = _positive_or_none(chunk.usage.get("prompt_tokens"))
            self.output_tokens = _positive_or_none(chunk.usage.get("completion_tokens"))

    def add_reply(self, reply: PoolingReply) -> None:
        """Record the whole reply of a pooling model. Some rerankers report only a total."""
        self.chunk_times.append(reply.arrival_time)
        num_tokens = reply.usage.get("prompt_tokens") or reply.usage.get("total_tokens")
        self.reported_input_tokens = _positive_or_none(num_tokens)
        self.output_tokens = 0


async def send_request(
    client: ApiClient,
    request: SampleRequest,
    extra_body: Mapping[str, Any],
    request_id: str | None = None,
) -> RequestResult:
    """Send one request and time it. A failure is recorded in the result, never raised."""
    endpoint = client.endpoint
    build_fields = _pooling_fields if endpoint.is_pooling else _generation_fields
    fields = build_fields(request, endpoint.is_chat) | dict(extra_body)
    if request.model:
        fields["model"] = request.model
    body = json.dumps(fields).encode()
    result = RequestResult(request, start_time=time.perf_counter())
    try:
        async with asyncio.timeout(endpoint.timeout_seconds):
            if endpoint.is_pooling:
                result.add_reply(await client.pool(body, request_id))
            else:
                async with aclosing(client.stream(body, request_id)) as chunks:
                    async for chunk in chunks:
                        result.add_chunk(chunk)
    except TimeoutError:
        result.error = describe_timeout(endpoint.timeout_seconds)
    except ApiError as error:
        result.error = str(error)
        if len(result.error) > MAX_ERROR_CHARS:
            result.error = result.error[:MAX_ERROR_CHARS] + "..."
    return result


def _generation_fields(request: SampleRequest, is_chat: bool) -> dict[str, Any]:
    body: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
    if is_chat:
        body["messages"] = [{"role": "user", "content": request.prompt}]
        body["max_completion_tokens"] = request.max_tokens
    else:
        body["prompt"] = request.prompt
        body["max_tokens"] = request.max_tokens
    return body


def _pooling_fields(request: SampleRequest, is_chat: bool) -> dict[str, Any]:
    if request.query is not None:
        return {"query": request.query, "documents": request.prompt}
    if is_chat:
        return {"messages": [{"role": "user", "content": request.prompt}]}
    return {"input": request.prompt}


def _positive_or_none(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None
