"""The step loop of a text encoder: schedule whole texts, compute them, and return the results."""

import math
import time
from array import array
from collections.abc import Iterator

from stoker.ipc.engine_messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    PrefillChunk,
    ResolvedPooling,
    SchedulerStats,
)
from stoker.ipc.heartbeat import Heartbeat, Phase
from stoker.scheduler.text_scheduler import Text, TextBatch, TextScheduler
from stoker.worker.core_interface import WARM_UP_REQUEST_ID, Core, log_lowered_budget
from stoker.worker.pooling.results import find_not_finite
from stoker.worker.pooling.text_runner import TextRunner


class TextEncoderCore(Core):
    """The engine core of a text encoder. Nothing is in flight between two steps."""

    kv_connector = None

    def __init__(self, scheduler: TextScheduler, runner: TextRunner, heartbeat: Heartbeat) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._heartbeat = heartbeat
        self._stats = SchedulerStats()
        self._last_step_ids: list[int] = []

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.waiting)

    @property
    def request_ids(self) -> list[int]:
        return list(self.scheduler.waiting)

    @property
    def running_ids(self) -> list[int]:
        """The last step's texts. An API server reads this while the next step runs."""
        return self._last_step_ids

    @property
    def idle_timeout(self) -> float:
        return 0 if self.scheduler.waiting else math.inf

    def add_request(self, request: EngineCoreRequest) -> None:
        self.scheduler.add_request(request)

    def abort_requests(self, request_ids: list[int]) -> None:
        for request_id in request_ids:
            self.scheduler.finish_request(request_id)

    def warm_up(self) -> None:
        pooling = ResolvedPooling(task=self._runner.encoder.pooler.info.tasks[0])
        self._runner.execute_model([Text(WARM_UP_REQUEST_ID, array("i", [0]), pooling)])

    def lower_token_budget(self, num_tokens: int) -> bool:
        """A text that is longer than the limit still runs, alone."""
        limit = max(num_tokens, 1)
        if limit >= self.scheduler.max_num_batched_tokens:
            return False
        self.scheduler.max_num_batched_tokens = limit
        return True

    def step(self) -> Iterator[list[EngineCoreOutput]]:
        batch = self.scheduler.schedule()
        if self.on_scheduled:
            self.on_scheduled([text.request_id for text in batch.texts])
        chunks = [PrefillChunk(text.request_id, 0, len(text.token_ids)) for text in batch.texts]
        self._heartbeat.set_phase(Phase.PREFILL, [chunk[:3] for chunk in chunks])
        start_time = time.perf_counter()
        try:
            results = self._runner.execute_model(batch.texts)
        except Exception as error:
            if not self._recover_from_oom(error, batch):
                raise
            return
        self._record_step(batch, chunks, time.perf_counter() - start_time)
        self._heartbeat.set_phase(Phase.SCHEDULING)
        outputs = []
        for text, result in zip(batch.texts, results, strict=True):
            self.scheduler.finish_request(text.request_id)
            outputs.append(
                EngineCoreOutput(text.request_id, finish_reason="stop", pooling_output=result)
            )
        for index in find_not_finite(results):
            outputs[index] = EngineCoreOutput(outputs[index].request_id, finish_reason="not_finite")
        yield outputs

    def idle(self) -> None:
        pass

    def make_stats(self) -> SchedulerStats:
        stats, self._stats = self._stats, SchedulerStats()
        stats.num_running_reqs = len(self._last_step_ids)
        stats.num_waiting_reqs = len(self.scheduler.waiting)
        return stats

    def _record_step(self, batch: TextBatch, chunks: list[PrefillChunk], seconds: float) -> None:
        """Add a step to the statistics and the time model."""
        if batch.is_full:
            self.scheduler.time_model.observe(batch.num_tokens, batch.num_tokens, seconds)
        self._last_step_ids = [text.request_id for text in batch.texts]
        stats = self._stats
        stats.num_scheduled_tokens += batch.num_tokens
        stats.num_iteration_tokens += batch.num_tokens
        stats.step_seconds += seconds
        stats.prefill_chunks += chunks
        stats.started_ids += self._last_step_ids

    def _recover_from_oom(self, error: Exception, batch: TextBatch) -> bool:
        """If a step ran out of device memory, halve the token budget. False if that cannot help."""
        may_retry = len(batch.texts) > 1 and self._runner.device.is_out_of_memory(error)
        if not (may_retry and self.lower_token_budget(batch.num_tokens // 2)):
            return False
        log_lowered_budget(batch.num_tokens, self.scheduler.max_num_batched_tokens)
        return True
