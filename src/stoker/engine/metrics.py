"""What the engine has done, as plain numbers.

They live in the front, so they outlast a worker, and a token is counted where it reaches its
request, which a replayed one never does again. A prompt's tokens are counted as steps pass them,
each once.
"""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stoker.messages import Output, Prefill, StoreReport, Work

Reason = Literal["stop", "length", "abort", "error"]

RECENT = 256

# vLLM's buckets: a query across both kinds of server needs the same ones.
_SLOW = (0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_FIRST_TOKEN = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, *_SLOW, 160, 640, 2560)
_TOKEN = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, *_SLOW)
_REQUEST = (0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920)
_LENGTH = tuple(first * 10**power for power in range(8) for first in (1, 2, 5))

# When the request of this task came in, if that was before the engine heard of it.
arrival: ContextVar[float] = ContextVar("arrival")


class Histogram:
    """The client library's takes two locks and walks its buckets, for every token."""

    __slots__ = ("bounds", "counts", "recent", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0
        self.recent: deque[float] = deque(maxlen=RECENT)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value
        self.recent.append(value)

    def up_to(self, limit: float) -> "Histogram":
        """A copy without the buckets above `limit`."""
        copy = Histogram([bound for bound in self.bounds if bound <= limit])
        kept = len(copy.bounds)
        copy.counts, copy.sum = [*self.counts[:kept], sum(self.counts[kept:])], self.sum
        return copy


class Load(NamedTuple):
    running: int
    waiting: int
    cache_usage: float


@dataclass(slots=True)
class Trace:
    """One choice's way through the engine. A moment is 0 until it has come."""

    prompt: int
    max_tokens: int
    arrived: float
    queued: float
    scheduled: float = 0
    first: float = 0
    last: float = 0
    cached: int = 0
    tokens: int = 0
    preemptions: int = 0
    counted: int = 0  # Tokens of the prompt that are in the totals.


class Metrics:
    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.preemptions = 0
        self.loaded_tokens = 0  # Those of the cached that came from the store.
        self.store: StoreReport | None = None
        self.busy_seconds = 0.0
        self.endings: Counter[Reason] = Counter()
        self.rejections: Counter[str] = Counter()
        self.guesses: Counter[tuple[int, int]] = Counter()  # By how many were made and kept.
        self.first_token = Histogram(_FIRST_TOKEN)
        self.between_tokens, self.per_token = Histogram(_TOKEN), Histogram(_TOKEN)
        self.whole, self.queue, self.inference, self.prefill, self.decode = (
            Histogram((*_REQUEST, 7680)) for _ in range(5)
        )
        self.prompt_length, self.computed_length, self.output_length, self.longest, self.allowed = (
            Histogram(_LENGTH) for _ in range(5)
        )
        self.choices = Histogram((1, 2, 5, 10, 20))
        self.preempted = Histogram((1, 2, 3, 4, 5, 10, 20))
        self.step_tokens = Histogram((1, *(2**power for power in range(3, 15))))
        self.stepped_at = 0.0
        self._computed_tokens = 0  # Of prompts, also when they are computed again.
        self._last_prefill = (0, 0.0, 0.0)  # Its tokens, when it ended, and how long it took.
        self._lookups: deque[tuple[int, int, int]] = deque(maxlen=RECENT)

    @property
    def hit_rate(self) -> float:
        """The share of recent prompts' tokens that the prefix cache supplied."""
        asked = sum(prompt for prompt, _, _ in self._lookups)
        return sum(local for _, local, _ in self._lookups) / asked if asked else 0

    @property
    def store_hit_rate(self) -> float:
        """The share of the rest that the store supplied."""
        asked = sum(prompt - local for prompt, local, _ in self._lookups)
        return sum(loaded for _, _, loaded in self._lookups) / asked if asked else 0

    def computed_tokens(self, now: float) -> int:
        """Prompt tokens computed, for throughput.

        Those of the last step are added evenly over as long as it took. A step lasts about as long
        as a sample, so counting them at once would show now none and now two steps' worth.
        """
        tokens, ended, seconds = self._last_prefill
        left = max(0.0, 1 - (now - ended) / seconds) if seconds else 0
        return self._computed_tokens - int(tokens * left)

    def stepped(self, work: Work, trace_of: Callable[[int], Trace | None]) -> None:
        self.stepped_at = now = time.monotonic()
        self.preemptions += work.preemptions
        self.busy_seconds += work.seconds
        if work.iteration_tokens:
            self.step_tokens.observe(work.iteration_tokens)
        if work.prefills:
            tokens = sum(prefill.stop - prefill.start for prefill in work.prefills)
            self._computed_tokens += tokens
            self._last_prefill = tokens, now, work.prefill_seconds
        for prefill in work.prefills:
            if trace := trace_of(prefill.id):
                self._count_prompt(trace, prefill)
        if work.guesses:
            self.guesses.update(work.guesses)
        for number in work.preempted:
            if trace := trace_of(number):
                trace.preemptions += 1
        for number in work.started:
            if (trace := trace_of(number)) and not trace.scheduled:
                trace.scheduled = max(trace.queued, now - work.seconds)

    def advanced(self, trace: Trace, token: int | None, output: Output, when: float) -> None:
        if not trace.first:
            trace.first, trace.cached = when, output.cached
            self.first_token.observe(when - trace.arrived)
            self._lookups.append((trace.prompt, output.cached - output.loaded, output.loaded))
        elif when > trace.last:  # Guessed tokens come together, and are one output.
            self.between_tokens.observe(when - trace.last)
        trace.last = when
        if token is not None:
            trace.tokens += 1
            self.generated_tokens += 1

    def finished(self, trace: Trace, reason: Reason) -> None:
        self.endings[reason] += 1
        self.whole.observe(trace.last - trace.arrived)
        self.queue.observe(trace.scheduled - trace.queued)
        self.inference.observe(trace.last - trace.scheduled)
        self.prefill.observe(trace.first - trace.scheduled)
        self.decode.observe(trace.last - trace.first)
        if trace.tokens > 1:
            self.per_token.observe((trace.last - trace.first) / (trace.tokens - 1))
        self.prompt_length.observe(trace.prompt)
        self.computed_length.observe(trace.prompt - trace.cached)
        self.output_length.observe(trace.tokens)
        self.allowed.observe(trace.max_tokens)
        self.preempted.observe(trace.preemptions)

    def answered(self, traces: Sequence[Trace], n: int) -> None:
        """All choices of a request have finished. Each of its prompts has `n`."""
        for start in range(0, len(traces), n):
            self.choices.observe(n)
            self.longest.observe(max(trace.tokens for trace in traces[start : start + n]))

    def _count_prompt(self, trace: Trace, prefill: Prefill) -> None:
        """A replay or a preemption computes tokens again, and adds nothing here."""
        if prefill.stop > trace.counted:
            cached = max(0, prefill.start - trace.counted)
            self.prompt_tokens += prefill.stop - trace.counted
            self.cached_tokens += cached
            self.loaded_tokens += min(cached, prefill.loaded)
            trace.counted = prefill.stop
