"""The counters and histograms behind /metrics, the status page and the periodic log line.

They are kept in the API server, so they survive a worker's restart. An output token is counted
when it reaches its request, which happens once even if the request is resubmitted. Each prompt
token is counted the first time that a step passes it.
"""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, NamedTuple

from stoker.ipc.engine_messages import EngineCoreOutput, PrefillChunk, SchedulerStats
from stoker.ipc.store_messages import StoreReport

FinishedReason = Literal["stop", "length", "abort", "error"]

NUM_RECENT = 256  # How many values are kept for percentiles and hit rates.

# These are vLLM's buckets, so that one query works across both kinds of server.
_SLOW_BUCKETS = (0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80)
_TTFT_BUCKETS = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25),
    *_SLOW_BUCKETS,
    *(160, 640, 2560),
)
_TOKEN_LATENCY_BUCKETS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, *_SLOW_BUCKETS)
_REQUEST_LATENCY_BUCKETS = (
    *(0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60),
    *(120, 240, 480, 960, 1920, 7680),
)
_LENGTH_BUCKETS = tuple(digit * 10**power for power in range(8) for digit in (1, 2, 5))

# When the current task's request arrived at the HTTP server, by `time.monotonic`.
arrival_time: ContextVar[float] = ContextVar("arrival_time")


class Histogram:
    """A Prometheus-style histogram that also keeps its most recent values.

    That of prometheus_client takes two locks and walks its buckets, too slow for every token.
    """

    __slots__ = ("bounds", "counts", "recent", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = tuple(map(float, bounds))
        self.counts = [0] * (len(bounds) + 1)  # Not cumulative. The last bucket has no bound.
        self.sum = 0.0
        self.recent: deque[float] = deque(maxlen=NUM_RECENT)

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value
        self.recent.append(value)

    def up_to(self, limit: float) -> "Histogram":
        """A copy in which the buckets above `limit` are merged into the unbounded one."""
        copy = Histogram([bound for bound in self.bounds if bound <= limit])
        num_kept = len(copy.bounds)
        copy.counts = [*self.counts[:num_kept], sum(self.counts[num_kept:])]
        copy.sum = self.sum
        return copy


class QueueStats(NamedTuple):
    """How many sequences are running and waiting, and the share of the KV cache that is in use."""

    running: int
    waiting: int
    cache_usage: float


@dataclass(slots=True)
class RequestStats:
    """The timestamps and token counts of one choice. A timestamp is 0 until the event happens."""

    num_prompt_tokens: int
    max_tokens: int | None  # None for an input of a pooling model.
    arrival_time: float
    queued_time: float
    scheduled_time: float = 0
    first_token_time: float = 0
    last_token_time: float = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    num_preemptions: int = 0
    num_counted_prompt_tokens: int = 0  # Those that are in the engine's totals already.
    # Set while its request is traced. It is given an event's name and attributes.
    on_event: Callable[[str, dict[str, str | int]], None] | None = None


class _CacheLookup(NamedTuple):
    """Where one prompt's tokens came from."""

    num_prompt_tokens: int
    num_local_hits: int
    num_store_hits: int


class _PrefillStep(NamedTuple):
    """A step that computed prompt tokens."""

    num_tokens: int
    end_time: float
    seconds: float


class EngineStats:
    """The statistics of one API server since it started."""

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.cached_tokens = 0
        self.loaded_tokens = 0  # The cached tokens that came from the KV store.
        self.recomputed_tokens = 0  # Of prompts, after a preemption or a lost KV cache.
        self.generated_tokens = 0
        self.preemptions = 0
        self.busy_seconds = 0.0
        self.store_report: StoreReport | None = None
        self.finish_reasons: Counter[FinishedReason] = Counter()
        self.rejections: Counter[str] = Counter()
        self.kv_transfer_tickets: Counter[str] = Counter()  # By outcome.
        self.drafts: Counter[tuple[int, int]] = Counter()  # By draft tokens and accepted tokens.

        self.time_to_first_token = Histogram(_TTFT_BUCKETS)
        self.inter_token_latency = Histogram(_TOKEN_LATENCY_BUCKETS)
        self.time_per_output_token = Histogram(_TOKEN_LATENCY_BUCKETS)
        self.e2e_latency = Histogram(_REQUEST_LATENCY_BUCKETS)
        self.queue_time = Histogram(_REQUEST_LATENCY_BUCKETS)
        self.inference_time = Histogram(_REQUEST_LATENCY_BUCKETS)
        self.prefill_time = Histogram(_REQUEST_LATENCY_BUCKETS)
        self.decode_time = Histogram(_REQUEST_LATENCY_BUCKETS)
        self.prompt_length = Histogram(_LENGTH_BUCKETS)
        self.computed_prompt_length = Histogram(_LENGTH_BUCKETS)
        self.output_length = Histogram(_LENGTH_BUCKETS)
        self.max_output_length = Histogram(_LENGTH_BUCKETS)  # Among the choices of a prompt.
        self.max_tokens_param = Histogram(_LENGTH_BUCKETS)
        self.n_param = Histogram((1, 2, 5, 10, 20))
        self.preemptions_per_request = Histogram((1, 2, 3, 4, 5, 10, 20))
        self.iteration_tokens = Histogram((1, *(2**power for power in range(3, 15))))

        self.last_step_time = 0.0
        self._computed_prompt_tokens = 0  # Recomputed ones included.
        self._last_prefill = _PrefillStep(0, 0.0, 0.0)
        self._recent_lookups: deque[_CacheLookup] = deque(maxlen=NUM_RECENT)

    @property
    def prefix_cache_hit_rate(self) -> float:
        """The share of recent prompts' tokens that the prefix cache supplied."""
        queries = sum(lookup.num_prompt_tokens for lookup in self._recent_lookups)
        hits = sum(lookup.num_local_hits for lookup in self._recent_lookups)
        return hits / queries if queries else 0

    @property
    def store_hit_rate(self) -> float:
        """The share of recent prefix cache misses, in tokens, that the KV store supplied."""
        queries = sum(each.num_prompt_tokens - each.num_local_hits for each in self._recent_lookups)
        hits = sum(lookup.num_store_hits for lookup in self._recent_lookups)
        return hits / queries if queries else 0

    def computed_prompt_tokens(self, now: float) -> int:
        """The total of computed prompt tokens at time `now`, smoothed for measuring throughput.

        The last step's tokens are added evenly over as long as that step took. A step lasts about
        one sampling interval, so adding them at once would give some samples no step and some two.
        """
        num_tokens, end_time, seconds = self._last_prefill
        share_pending = max(0.0, 1 - (now - end_time) / seconds) if seconds else 0
        return self._computed_prompt_tokens - int(num_tokens * share_pending)

    def record_step(
        self, step: SchedulerStats, find_request: Callable[[int], RequestStats | None]
    ) -> None:
        """Record a worker's step. `find_request` gives a sequence's statistics by its id."""
        self.last_step_time = now = time.monotonic()
        self.preemptions += step.num_preemptions
        self.busy_seconds += step.step_seconds
        if step.num_iteration_tokens:
            self.iteration_tokens.observe(step.num_iteration_tokens)
        if step.prefill_chunks:
            num_tokens = sum(prefill.stop - prefill.start for prefill in step.prefill_chunks)
            self._computed_prompt_tokens += num_tokens
            self._last_prefill = _PrefillStep(num_tokens, now, step.prefill_seconds)
        for prefill in step.prefill_chunks:
            if request := find_request(prefill.request_id):
                self._count_prompt_tokens(request, prefill)
        if step.spec_decode_counts:
            self.drafts.update(step.spec_decode_counts)
        for request_id in step.preempted_ids:
            if request := find_request(request_id):
                request.num_preemptions += 1
                if request.on_event:
                    request.on_event("preemption", {})
        for request_id in step.started_ids:
            if (request := find_request(request_id)) and not request.scheduled_time:
                request.scheduled_time = max(request.queued_time, now - step.step_seconds)

    def record_output(
        self, request: RequestStats, token: int | None, output: EngineCoreOutput, output_time: float
    ) -> None:
        """Record one output of a choice, which came from the worker at `output_time`."""
        if not request.first_token_time:
            request.first_token_time = output_time
            request.num_cached_tokens = output.num_cached_tokens
            self.time_to_first_token.observe(output_time - request.arrival_time)
            lookup = _CacheLookup(
                request.num_prompt_tokens,
                output.num_cached_tokens - output.num_external_tokens,
                output.num_external_tokens,
            )
            self._recent_lookups.append(lookup)
        elif output_time > request.last_token_time:  # Accepted draft tokens count as one output.
            self.inter_token_latency.observe(output_time - request.last_token_time)
        request.last_token_time = output_time
        if token is not None:
            request.num_output_tokens += 1
            self.generated_tokens += 1

    def record_finished_choice(self, request: RequestStats, reason: FinishedReason) -> None:
        decode_seconds = request.last_token_time - request.first_token_time
        self.finish_reasons[reason] += 1
        self.e2e_latency.observe(request.last_token_time - request.arrival_time)
        self.queue_time.observe(request.scheduled_time - request.queued_time)
        self.inference_time.observe(request.last_token_time - request.scheduled_time)
        self.prefill_time.observe(request.first_token_time - request.scheduled_time)
        self.decode_time.observe(decode_seconds)
        if request.num_output_tokens > 1:
            self.time_per_output_token.observe(decode_seconds / (request.num_output_tokens - 1))
        self.prompt_length.observe(request.num_prompt_tokens)
        self.computed_prompt_length.observe(request.num_prompt_tokens - request.num_cached_tokens)
        self.output_length.observe(request.num_output_tokens)
        if request.max_tokens is not None:
            self.max_tokens_param.observe(request.max_tokens)
        self.preemptions_per_request.observe(request.num_preemptions)

    def record_finished_request(self, choices: Sequence[RequestStats], n: int) -> None:
        """Record a request whose choices have all finished. Each of its prompts has `n`."""
        for start in range(0, len(choices), n):
            self.n_param.observe(n)
            self.max_output_length.observe(
                max(each.num_output_tokens for each in choices[start : start + n])
            )

    def _count_prompt_tokens(self, request: RequestStats, prefill: PrefillChunk) -> None:
        """Count a prefill's tokens, except those recomputed after a preemption or a crash."""
        repeated_stop = min(prefill.stop, request.num_counted_prompt_tokens)
        self.recomputed_tokens += max(0, repeated_stop - prefill.start)
        if prefill.stop > request.num_counted_prompt_tokens:
            num_cached = max(0, prefill.start - request.num_counted_prompt_tokens)
            self.prompt_tokens += prefill.stop - request.num_counted_prompt_tokens
            self.cached_tokens += num_cached
            self.loaded_tokens += min(num_cached, prefill.num_external_tokens)
            request.num_counted_prompt_tokens = prefill.stop
