"""The span of one request. It holds counts, times and ids, and no text of a prompt or an error."""

import time
from collections.abc import Iterator
from functools import partial

from opentelemetry.trace import Span, StatusCode
from opentelemetry.util.types import AttributeValue

from stoker.engine.pooling.job import PoolingJob
from stoker.engine.request_stream import RequestStream, Usage
from stoker.engine.stats import RequestStats

Work = RequestStream | PoolingJob
MAX_ID_CHARACTERS = 300


class RequestSpan:
    """Ends once its caller and all its work on the engine are done.

    A request may give the engine no work or several pieces, and a background response's work
    outlives its caller.
    """

    def __init__(self, span: Span) -> None:
        self._span = span
        self._start_time = time.monotonic()
        self._num_holders = 1  # The caller, and each piece of work that is running.
        self._choices: list[RequestStats] = []
        self._usages: list[Usage] = []
        self._error: Exception | None = None
        self._is_aborted = False

    def add_work(self, work: Work) -> None:
        """Follow a request that the engine has admitted, until `finish_work`."""
        self._num_holders += 1
        if isinstance(work, RequestStream) and not self._choices:
            sampling = work.request.sampling_per_prompt[0]
            self._span.set_attributes(
                {
                    "gen_ai.request.max_tokens": sampling.max_tokens,
                    "gen_ai.request.n": work.request.n,
                    "gen_ai.request.temperature": sampling.temperature,
                    "gen_ai.request.top_p": sampling.top_p,
                }
            )
            if adapter := work.request.adapter:
                self._span.set_attribute("gen_ai.response.model", adapter.name)
        for choice in work.choice_stats:
            choice.on_event = partial(self._add_event, len(self._choices))
            self._choices.append(choice)

    def finish_work(self, work: Work) -> None:
        for choice in work.choice_stats:
            choice.on_event = None
        self._usages.append(work.usage)
        if not work.is_finished:
            self._is_aborted = True
            self._error = self._error or work.error
        self._release()

    def finish_call(self, request_id: str | None, error: Exception | None = None) -> None:
        """Record that the caller is done, and the error that it was given."""
        if request_id:
            self.set_attribute("gen_ai.request.id", request_id[:MAX_ID_CHARACTERS])
        self._error = self._error or error
        self._release()

    def set_attribute(self, name: str, value: AttributeValue) -> None:
        self._span.set_attribute(name, value)

    def _add_event(self, sequence: int, name: str, details: dict[str, str | int]) -> None:
        self._span.add_event(name, {"stoker.sequence": sequence} | details)

    def _release(self) -> None:
        self._num_holders -= 1
        if self._num_holders:
            return
        outcome = "aborted" if self._is_aborted or not self._usages else "finished"
        if self._error:
            outcome = "failed"
            # Its message may quote the request. The access log has it, under the same id.
            self._span.set_status(StatusCode.ERROR, type(self._error).__name__)
            self.set_attribute("error.type", type(self._error).__name__)
        self.set_attribute("stoker.outcome", outcome)
        if self._usages:
            usage = Usage(*map(sum, zip(*self._usages, strict=True)))
            self.set_attribute("gen_ai.usage.prompt_tokens", usage.prompt_tokens)
            self.set_attribute("gen_ai.usage.completion_tokens", usage.completion_tokens)
            self.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)
            self.set_attribute("gen_ai.usage.num_sequences", len(self._choices))
        for name, seconds in self._latencies():
            self.set_attribute(f"gen_ai.latency.{name}", seconds)
        self._span.end()

    def _latencies(self) -> Iterator[tuple[str, float]]:
        """vLLM's latencies in seconds, as far as the request got, over all its sequences."""
        choices = self._choices
        yield "e2e", time.monotonic() - self._start_time
        if not (started := [each.scheduled_time for each in choices if each.scheduled_time]):
            return
        scheduled = min(started)
        yield "time_in_queue", scheduled - choices[0].queued_time
        if answered := [each for each in choices if each.first_token_time]:
            first = min(each.first_token_time for each in answered)
            last = max(each.last_token_time for each in answered)
            yield "time_to_first_token", first - self._start_time
            yield "time_in_model_prefill", first - scheduled
            yield "time_in_model_decode", last - first
            yield "time_in_model_inference", last - scheduled
