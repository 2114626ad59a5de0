"""The last minute, second by second, and the periodic log line. An idle engine sets no timer."""

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from stoker.engine.metrics import Load, Metrics

log = logging.getLogger(__name__)

SAMPLE_SECONDS = 1
KEPT_SAMPLES = 60
SAMPLES_PER_LINE = 10


class Sample(NamedTuple):
    began: float
    ended: float
    prompt_tokens: int  # Computed, and so not those that were cached.
    generated_tokens: int
    load: Load


class History:
    def __init__(self, metrics: Metrics, load: Callable[[], Load], *, logged: bool) -> None:
        self.samples: deque[Sample] = deque(maxlen=KEPT_SAMPLES)
        self._metrics, self._load, self._logged = metrics, load, logged
        self._unlogged: list[Sample] = []
        self._counted = (0, 0)
        self._awake = False

    def wake(self) -> None:
        """There is work. Sampling goes on until a line finds none."""
        if not self._awake:
            self._awake = True
            asyncio.get_running_loop().call_later(SAMPLE_SECONDS, self._sample, time.monotonic())

    def _sample(self, began: float) -> None:
        (prompt, generated), load = self._counted, self._load()
        now = time.monotonic()
        self._counted = self._metrics.computed_tokens(now), self._metrics.generated_tokens
        prompt, generated = self._counted[0] - prompt, self._counted[1] - generated
        self.samples.append(Sample(began, now, prompt, generated, load))
        self._unlogged.append(self.samples[-1])
        self._awake = False
        if len(self._unlogged) == SAMPLES_PER_LINE:
            if self._logged:
                self._log(self._unlogged)
            self._unlogged = []
        unsampled = self._metrics.computed_tokens(math.inf) > self._counted[0]
        if self._unlogged or unsampled or load.running or load.waiting:
            self.wake()

    def _log(self, samples: list[Sample]) -> None:
        seconds, load = samples[-1].ended - samples[0].began, samples[-1].load
        external = f", External prefix cache hit rate: {self._metrics.store_hit_rate:.1%}"
        # In vLLM's words, "GPU" and all, since people's scripts look for them.
        log.info(
            "Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "
            "Running: %d reqs, Waiting: %d reqs, GPU KV cache usage: %.1f%%, "
            "Prefix cache hit rate: %.1f%%%s",
            sum(sample.prompt_tokens for sample in samples) / seconds,
            sum(sample.generated_tokens for sample in samples) / seconds,
            load.running,
            load.waiting,
            100 * load.cache_usage,
            100 * self._metrics.hit_rate,
            external if self._metrics.store else "",
        )
