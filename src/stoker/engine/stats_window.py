"""Throughput over the last minute, second by second, and the periodic statistics log line."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from stoker.engine.stats import EngineStats, QueueStats

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 1
MAX_SAMPLES = 60
SAMPLES_PER_LOG_LINE = 10


class Sample(NamedTuple):
    """The tokens of one sampling interval, and the queue at its end."""

    start_time: float
    end_time: float
    prompt_tokens: int  # Computed ones only, so no cache hits.
    generated_tokens: int
    queue_stats: QueueStats
    num_finished: int  # Choices that stopped, or inputs of a pooling model that got their result.


class StatsWindow:
    """Samples the engine's statistics every second while it is busy. Idle, it sets no timer."""

    def __init__(
        self, stats: EngineStats, get_queue_stats: Callable[[], QueueStats], *, log_stats: bool
    ) -> None:
        self.samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._stats = stats
        self._get_queue_stats = get_queue_stats
        self._log_stats = log_stats
        self._unlogged: list[Sample] = []
        # The totals at the last sample.
        self._prompt_tokens = 0
        self._generated_tokens = 0
        self._num_finished = 0
        self._has_timer = False

    def start_sampling(self) -> None:
        """Start the timer, unless it is running. It stops once a log line finds the engine idle."""
        if not self._has_timer:
            self._has_timer = True
            loop = asyncio.get_running_loop()
            loop.call_later(SAMPLE_SECONDS, self._take_sample, time.monotonic())

    def _take_sample(self, start_time: float) -> None:
        queue = self._get_queue_stats()
        now = time.monotonic()
        new_prompt_tokens = self._stats.computed_prompt_tokens(now) - self._prompt_tokens
        new_generated_tokens = self._stats.generated_tokens - self._generated_tokens
        self._prompt_tokens += new_prompt_tokens
        self._generated_tokens += new_generated_tokens
        new_finished = self._stats.finish_reasons["stop"] - self._num_finished
        self._num_finished += new_finished
        sample = Sample(
            start_time, now, new_prompt_tokens, new_generated_tokens, queue, new_finished
        )
        self.samples.append(sample)
        self._unlogged.append(sample)
        self._has_timer = False
        if len(self._unlogged) == SAMPLES_PER_LOG_LINE:
            if self._log_stats:
                self._log(self._unlogged)
            self._unlogged = []
        has_unsampled_tokens = self._stats.computed_prompt_tokens(math.inf) > self._prompt_tokens
        if self._unlogged or has_unsampled_tokens or queue.running or queue.waiting:
            self.start_sampling()

    def _log(self, samples: list[Sample]) -> None:
        seconds = samples[-1].end_time - samples[0].start_time
        queue = samples[-1].queue_stats
        external = f", External prefix cache hit rate: {self._stats.store_hit_rate:.1%}"
        # The wording is vLLM's, with "GPU" on any device, because people's scripts look for it.
        log.info(
            "Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "
            "Running: %d reqs, Waiting: %d reqs, GPU KV cache usage: %.1f%%, "
            "Prefix cache hit rate: %.1f%%%s",
            sum(sample.prompt_tokens for sample in samples) / seconds,
            sum(sample.generated_tokens for sample in samples) / seconds,
            queue.running,
            queue.waiting,
            100 * queue.cache_usage,
            100 * self._stats.prefix_cache_hit_rate,
            external if self._stats.store_report else "",
        )
