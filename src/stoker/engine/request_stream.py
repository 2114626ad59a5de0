"""A running request, as a stream of deltas.

Outputs are detokenized in the task that reads the stream, so an exception ends only that request.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from stoker.engine.journal import Journal, JournalEntry
from stoker.engine.output_processor import OutputProcessor
from stoker.engine.output_validator import OutputValidator
from stoker.engine.request import ChoiceDelta, ProcessedRequest
from stoker.engine.stats import RequestStats, arrival_time
from stoker.errors import RequestError
from stoker.ipc.engine_messages import EngineCoreOutput
from stoker.outputs import WeightVersionSpan
from stoker.text.tokenizer import Tokenizer

# Backpressure: how many tokens and logprobs may wait for a reader. Past this, the request is
# withdrawn from its worker, and submitted again when the reader has caught up.
MAX_UNREAD = 16384


class Usage(NamedTuple):
    """A request's token counts. The cached tokens are part of the prompt's."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


class RequestStream:
    """Submits a request's choices to the journal, and gives their outputs to one reader.

    Use it as a context manager: leaving the block aborts whatever has not finished.
    """

    def __init__(
        self,
        request: ProcessedRequest,
        journal: Journal,
        tokenizer: Tokenizer | None,
        on_close: Callable[["RequestStream"], None],
        validator: OutputValidator | None,
        *,
        fair_share: bool,
        is_held: bool,
    ) -> None:
        """With `fair_share`, the scheduler gives all the choices together one request's share."""
        self.request = request
        self.has_started = False  # Whether any choice has run. Kept only under --max-queue-time.
        self._journal = journal
        self._stats = journal.stats
        self._on_close = on_close
        num_choices = request.num_choices
        self._choices = [OutputProcessor(request, index, tokenizer) for index in range(num_choices)]
        group_id = journal.new_id() if fair_share and num_choices > 1 else None
        prompt_ids = [journal.new_id() for _ in request.prompts]
        self._entries = [self._make_entry(choice, group_id, prompt_ids) for choice in self._choices]
        self.choice_stats = [entry.stats for entry in self._entries]
        self._num_unfinished = num_choices
        self._inbox: list[
            tuple[OutputProcessor, EngineCoreOutput, float]
        ] = []  # With the arrival time.
        self._num_unread = 0
        self._wakeup = asyncio.Event()
        self._error: Exception | None = None
        self._validator = validator
        self._validation_tasks: set[asyncio.Task[None]] = set()
        self._validated: list[
            ChoiceDelta
        ] = []  # Last deltas that passed validation, and are unread.
        # Each version of the weights that it has run on, with the choices' lengths at its start.
        self._version_starts: list[tuple[str, list[int]]] = []
        for entry in self._entries:
            entry.is_held = is_held
        journal.submit(self._entries)

    def __enter__(self) -> "RequestStream":
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.withdraw(self._entries)
        for task in self._validation_tasks:
            task.cancel()
        if self._entries and self._num_unfinished:
            self._record_unfinished()
        self._entries.clear()  # They refer back to this object, and a cycle would wait for the GC.
        self._on_close(self)

    @property
    def is_finished(self) -> bool:
        return not self._num_unfinished

    @property
    def error(self) -> Exception | None:
        return self._error

    @property
    def usage(self) -> Usage:
        first_choices = self._choices[:: self.request.n]  # A prompt counts once, whatever n is.
        return Usage(
            prompt_tokens=sum(len(choice.prompt) for choice in first_choices),
            completion_tokens=sum(choice.num_output_tokens for choice in self._choices),
            cached_tokens=sum(choice.num_cached_tokens or 0 for choice in first_choices),
        )

    @property
    def num_cached_tokens(self) -> int:
        """How many tokens of the first prompt were cached."""
        return self._choices[0].num_cached_tokens or 0

    @property
    def weight_version(self) -> str:
        """The label of the weights that it last ran on."""
        return self._version_starts[-1][0]

    def begin_weight_version(self, label: str) -> None:
        """Record that the weights with this label make the tokens from here on."""
        if not self._version_starts or label != self.weight_version:
            lengths = [len(entry.output_token_ids) for entry in self._entries]
            self._version_starts.append((label, lengths))

    def set_held(self, is_held: bool) -> None:
        self._journal.set_held(self._entries, is_held)

    def abort(self) -> None:
        """Finish each choice after the tokens that it has, with the reason "abort"."""
        self._journal.withdraw(self._entries)
        for choice, entry in zip(self._choices, self._entries, strict=True):
            if not (entry.is_finished or self._error):
                entry.is_finished = True
                self._inbox.append((choice, EngineCoreOutput(0, finish_reason="abort"), 0))
        self._wakeup.set()

    def fail(self, error: Exception) -> None:
        """End the request. The reader gets the outputs that have arrived, and then `error`."""
        self._error = self._error or error
        self._journal.withdraw(self._entries)
        self._wakeup.set()

    async def wait_started(self) -> None:
        """Wait until a choice begins to run or has output. Raise if the request fails first."""
        while not (self.has_started or self._inbox):
            if self._error:
                raise self._error
            self._wakeup.clear()
            await self._wakeup.wait()

    async def read(self, timeout: float | None = None) -> list[ChoiceDelta]:
        """Wait for new deltas and return them. After `timeout` seconds, return an empty list."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout or None):
                while not (deltas := self._process_inbox()):
                    if self._error:
                        raise self._error
                    self._wakeup.clear()
                    await self._wakeup.wait()
                return deltas
        return []

    def _make_entry(
        self, choice: OutputProcessor, group_id: int | None, prompt_ids: list[int]
    ) -> JournalEntry:
        request = self.request
        prompt_index, sample_index = divmod(choice.index, request.n)
        sampling = request.sampling_per_prompt[prompt_index]
        sampling = msgspec.structs.replace(sampling, seed=(sampling.seed + sample_index) % 2**64)
        now = time.monotonic()
        return JournalEntry(
            prompt=choice.prompt,
            sampling=sampling,
            digest=request.digests[prompt_index],
            cache_salt=request.cache_salt,
            priority=request.priority,
            on_output=partial(self._on_output, choice),
            on_start=self._on_start,
            stats=RequestStats(
                len(choice.prompt), sampling.max_tokens, arrival_time.get(now), queued_time=now
            ),
            mm_items=request.mm_items[prompt_index],
            kv_transfer=request.kv_transfer,
            adapter=request.adapter,
            group_id=group_id,
            prompt_id=prompt_ids[prompt_index],
            is_extra_choice=group_id is not None and choice.index > 0,
        )

    def _on_start(self) -> None:
        self.has_started = True
        self._wakeup.set()

    def _on_output(self, choice: OutputProcessor, output: EngineCoreOutput) -> None:
        self._inbox.append((choice, output, self._stats.last_step_time))
        self._num_unread += 1 + (len(output.logprobs.top_token_ids) if output.logprobs else 0)
        if self._num_unread > MAX_UNREAD + len(self._entries):
            self._journal.withdraw(self._entries)
        self._wakeup.set()

    def _process_inbox(self) -> list[ChoiceDelta]:
        """Turn the outputs that have arrived into deltas, and resume a paused request."""
        inbox, self._inbox = self._inbox, []
        deltas, self._validated = self._validated, []
        may_be_paused = self._num_unread > MAX_UNREAD
        self._num_unread = 0
        for validated in deltas:
            self._record_finished(validated)
        for choice, output, output_time in inbox:
            try:
                delta = choice.process(output)
            except RequestError as error:
                self.fail(error)
                break
            if delta:
                entry = self._entries[choice.index]
                if delta.finish_reason != "abort":
                    self._stats.record_output(entry.stats, delta.token, output, output_time)
                if delta.finish_reason:
                    delta.weight_versions = self._list_weight_versions(choice)
                    self._journal.withdraw([entry])
                    entry.is_finished = True
                if not self._hold_for_validation(delta):
                    deltas.append(delta)
                    if delta.finish_reason:
                        self._record_finished(delta)
        if may_be_paused and not self._error:
            self._journal.submit(self._entries)
        return deltas

    def _list_weight_versions(self, choice: OutputProcessor) -> list[WeightVersionSpan]:
        """The spans of a finished choice. With no tokens, it has an empty one."""
        spans = []
        end = choice.num_output_tokens
        for label, lengths in reversed(self._version_starts):
            if (start := lengths[choice.index]) < end:
                spans.append(WeightVersionSpan(label, start, end))
                end = start
        return spans[::-1] or [WeightVersionSpan(self.weight_version, 0, 0)]

    def _hold_for_validation(self, delta: ChoiceDelta) -> bool:
        """Pass a delta to the validator, and return whether it must wait for the result.

        A delta that finishes with `stop` is given out only once its choice is known to be valid.
        """
        if self._validator is None:
            return False
        self._validator.add(delta)
        if delta.finish_reason != "stop":
            return False
        task = asyncio.create_task(self._validate(self._validator, delta))
        self._validation_tasks.add(task)
        task.add_done_callback(self._validation_tasks.discard)
        return True

    async def _validate(self, validator: OutputValidator, delta: ChoiceDelta) -> None:
        try:
            await validator.validate(delta)
        except Exception as error:  # The reader raises it.
            self.fail(error)
        else:
            self._validated.append(delta)
            self._wakeup.set()

    def _record_finished(self, delta: ChoiceDelta) -> None:
        assert delta.finish_reason
        self._num_unfinished -= 1
        if delta.finish_reason == "abort":  # Its latencies would mean nothing.
            self._stats.finish_reasons["abort"] += 1
            return
        self._stats.record_finished_choice(self._entries[delta.index].stats, delta.finish_reason)
        if self.is_finished:
            self._stats.record_finished_request(self.choice_stats, self.request.n)

    def _record_unfinished(self) -> None:
        """Count the aborted or failed choices, and the tokens that nobody will read."""
        for choice, output, output_time in self._inbox:
            if output.new_token_id is not None and not choice.is_finished:
                entry = self._entries[choice.index]
                self._stats.record_output(entry.stats, output.new_token_id, output, output_time)
        self._inbox.clear()
        self._stats.finish_reasons["error" if self._error else "abort"] += self._num_unfinished
