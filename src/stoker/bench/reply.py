"""One request's prompt, and what its stream told us."""

import json
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from stoker.bench.sse import Event


@dataclass(frozen=True)
class Prompt:
    content: str | list[int]
    tokens: int  # By our own count.
    max_tokens: int
    model: str | None = None  # None: the run's.


class StreamFailed(Exception):
    """The server answered, but not with a whole completion."""


@dataclass
class Reply:
    """Times are seconds on the `time.perf_counter` clock."""

    prompt: Prompt
    sent: float
    queue_time: float = 0.0
    chunk_times: list[float] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    reported_input: int | None = None
    output_tokens: int | None = None  # None until the server reports them or we count them.
    finished: bool = False
    closed: bool = False  # The server has sent [DONE].
    error: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def input_tokens(self) -> int:
        return self.reported_input or self.prompt.tokens

    @property
    def generated(self) -> int:
        """Output tokens that count towards throughput."""
        return 0 if self.error else self.output_tokens or 0

    @property
    def ttft(self) -> float:
        return self.chunk_times[0] - self.sent if self.chunk_times else 0.0

    @property
    def latency(self) -> float:
        return self.chunk_times[-1] - self.sent if self.chunk_times else 0.0

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.chunk_times)]

    @property
    def tpot(self) -> float:
        return (self.latency - self.ttft) / (self.generated - 1) if self.generated > 1 else 0.0

    def take(self, event: Event, now: float) -> None:
        if event.name == "error":
            raise StreamFailed(f"Error event: {error_message(event.data)}")
        if event.name == "ping" or self.closed:
            return
        if event.data == "[DONE]":
            self.finished = self.closed = True
            return
        try:
            chunk = json.loads(event.data)
            if chunk.get("error") or chunk.get("object") == "error":
                raise StreamFailed(f"Error event: {error_message(event.data)}")
            if choices := chunk.get("choices"):
                self._take_choice(choices[0], now)
            # Usage may have a chunk of its own, or ride on the last one, or on all of them.
            if usage := chunk.get("usage"):
                self.reported_input = _count(usage.get("prompt_tokens"))
                self.output_tokens = _count(usage.get("completion_tokens"))
        except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
            raise StreamFailed("An event was cut short or is not a completion chunk.") from None

    def _take_choice(self, choice: dict[str, Any], now: float) -> None:
        reason = choice.get("finish_reason")
        if reason in ("abort", "error"):
            raise StreamFailed(f"The server ended the request with finish_reason {reason}.")
        self.finished = self.finished or bool(reason)
        self.chunk_times.append(now)
        delta = choice.get("delta") or {}
        thought = delta.get("reasoning") or delta.get("reasoning_content")
        parts = (choice.get("text"), thought, delta.get("content"))
        self.pieces += [part for part in parts if part and isinstance(part, str)]


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


def error_message(body: str) -> str:
    """The message in any of the error shapes that servers use, or else the body as it is."""
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return body
    for key in ("error", "detail", "message"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    return value if isinstance(value, str) else body
