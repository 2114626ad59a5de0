"""A running pooling request."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Self

from stoker.engine.journal import Journal, JournalEntry
from stoker.engine.pooling.request import ProcessedPoolingRequest
from stoker.engine.request_stream import Usage
from stoker.engine.stats import RequestStats, arrival_time
from stoker.errors import GenerationFailed, Unavailable
from stoker.ipc.engine_messages import Array, EngineCoreOutput, ResolvedSampling

_UNUSED_SAMPLING = ResolvedSampling(max_tokens=1)


class PoolingJob:
    """Submits a request's inputs to the journal, and collects their outputs.

    Use it as a context manager: leaving the block aborts whatever has not finished.
    """

    def __init__(
        self,
        request: ProcessedPoolingRequest,
        journal: Journal,
        on_close: Callable[["PoolingJob"], None],
        *,
        fair_share: bool,
        is_held: bool,
    ) -> None:
        """With `fair_share`, the scheduler gives all the inputs together one request's share."""
        self.request = request
        self.has_started = False  # Whether any input has run. Kept only under --max-queue-time.
        self._journal = journal
        self._on_close = on_close
        self._outputs: dict[int, EngineCoreOutput] = {}  # By input.
        self._finish_time = 0.0
        self._error: Exception | None = None
        self._wakeup = asyncio.Event()
        now = time.monotonic()
        arrived = arrival_time.get(now)
        self._input_stats = [
            RequestStats(len(prompt), None, arrived, queued_time=now) for prompt in request.prompts
        ]
        group_id = journal.new_id() if fair_share and len(request.prompts) > 1 else None
        self._entries = [self._make_entry(i, group_id) for i in range(len(request.prompts))]
        self.weight_version = ""  # The label of the weights that it last ran on.
        for entry in self._entries:
            entry.is_held = is_held
        journal.submit(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_finished:
            self._record_finished(next(reversed(self._outputs)), self._finish_time)
        else:
            self._journal.withdraw(self._entries)
            num_unfinished = len(self._entries) - len(self._outputs)
            finish_reasons = self._journal.stats.finish_reasons
            finish_reasons["error" if self._error else "abort"] += num_unfinished
        self._entries = []  # They refer back to this object, and a cycle would wait for the GC.
        self._on_close(self)

    @property
    def is_finished(self) -> bool:
        return len(self._outputs) == len(self.request.prompts)

    @property
    def outputs(self) -> list[Array]:
        """Each input's result in float32: a vector, or a row for each token. Wait for it first."""
        outputs = [self._outputs[index].pooling_output for index in range(len(self._input_stats))]
        return [output for output in outputs if output is not None]

    @property
    def num_cached_tokens(self) -> list[int]:
        """For each input, how many of its tokens were cached. Wait for it first."""
        return [self._outputs[index].num_cached_tokens for index in range(len(self._input_stats))]

    @property
    def choice_stats(self) -> list[RequestStats]:
        """Those of each input."""
        return self._input_stats

    @property
    def error(self) -> Exception | None:
        return self._error

    @property
    def usage(self) -> Usage:
        num_cached = sum(output.num_cached_tokens for output in self._outputs.values())
        return Usage(self.request.num_tokens, 0, num_cached)

    def begin_weight_version(self, label: str) -> None:
        if not self.is_finished:
            self.weight_version = label

    def set_held(self, is_held: bool) -> None:
        self._journal.set_held(self._entries, is_held)

    def abort(self) -> None:
        self.fail(Unavailable("The request was aborted on the server.", "Send it again."))

    def fail(self, error: Exception) -> None:
        """End the request, so that `wait` raises `error` unless every output has arrived."""
        self._error = self._error or error
        self._journal.withdraw(self._entries)
        self._wakeup.set()

    async def wait(self, timeout: float | None = None) -> None:
        """Wait for every output, or for `timeout` seconds if that is sooner: see `is_finished`."""
        if not (self.is_finished or self._error):
            self._wakeup.clear()
            loop = asyncio.get_running_loop()
            timer = loop.call_later(timeout, self._wakeup.set) if timeout else None
            try:
                await self._wakeup.wait()
            finally:
                if timer:
                    timer.cancel()
        if self._error and not self.is_finished:
            raise self._error

    def _make_entry(self, index: int, group_id: int | None) -> JournalEntry:
        request = self.request
        return JournalEntry(
            prompt=request.prompts[index],
            sampling=_UNUSED_SAMPLING,
            digest=request.digests[index],
            cache_salt=request.cache_salt,
            priority=request.priority,
            on_output=partial(self._on_output, index),
            on_start=self._on_start,
            stats=self._input_stats[index],
            group_id=group_id,
            is_extra_choice=group_id is not None and index > 0,
            pooling=request.pooling_per_prompt[index],
        )

    def _on_start(self) -> None:
        self.has_started = True

    def _on_output(self, index: int, output: EngineCoreOutput) -> None:
        if output.pooling_output is None:
            if output.finish_reason:
                self.fail(_describe_failure(index, output.finish_reason))
            return
        self._outputs[index] = output
        output_time = self._journal.stats.last_step_time
        if self.is_finished:  # The last input is recorded at exit, so that no reply waits for that.
            self._finish_time = output_time
            self._wakeup.set()
        else:
            self._record_finished(index, output_time)

    def _record_finished(self, index: int, output_time: float) -> None:
        stats, input_stats = self._journal.stats, self._input_stats[index]
        stats.record_output(input_stats, None, self._outputs[index], output_time)
        stats.record_finished_choice(input_stats, "stop")
        stats.record_finished_request([input_stats], n=1)


def _describe_failure(index: int, finish_reason: str) -> GenerationFailed:
    if finish_reason == "not_finite":
        return GenerationFailed(
            f"The model produced values that are not finite for input {index}.",
            "If it runs in float16, try --dtype bfloat16.",
        )
    return GenerationFailed(
        f"Input {index} was ended with no result ({finish_reason}).",
        "This is a fault in the server: see its log.",
    )
