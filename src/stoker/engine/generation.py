"""A request in flight. Its text is made in its reader's own task, so its faults are its own."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec

from stoker.engine.choice import Choice
from stoker.engine.final_check import FinalCheck
from stoker.engine.journal import Entry, Journal
from stoker.engine.metrics import Trace, arrival
from stoker.engine.request import Delta, Job
from stoker.errors import RequestError
from stoker.messages import Output
from stoker.text.tokenizer import Tokenizer

# Tokens and logprobs that may wait for a reader. Past it the request leaves the replica, and is
# submitted again when its reader has caught up.
MAX_UNREAD = 16384


class Usage(NamedTuple):
    prompt: int
    completion: int
    cached: int


class Generation:
    """Use it as a context manager: leaving the block aborts whatever has not finished."""

    def __init__(
        self,
        job: Job,
        journal: Journal,
        tokenizer: Tokenizer | None,
        on_close: Callable[["Generation"], None],
        final_check: FinalCheck | None,
        *,
        fair: bool,
    ) -> None:
        """With `fair`, its choices share one request's part of the engine."""
        self.job = job
        self._journal, self._metrics, self._on_close = journal, journal.metrics, on_close
        count = len(job.prompts) * job.options.n
        self.choices = [Choice(job, index, tokenizer) for index in range(count)]
        group = journal.new_id() if fair and count > 1 else None
        ids = [journal.new_id() for _ in job.prompts]
        self.entries = [self._entry(choice, group, ids) for choice in self.choices]
        self._unfinished = count
        self._inbox: list[tuple[Choice, Output, float]] = []  # With the time of arrival.
        self._unread = 0
        self._arrived = asyncio.Event()
        self._error: Exception | None = None
        self._final_check = final_check
        self._checking: set[asyncio.Task[None]] = set()
        self._checked: list[Delta] = []  # Last deltas that have passed, and are not yet read.
        journal.run(self.entries)

    def __enter__(self) -> "Generation":
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.withdraw(self.entries)
        for task in self._checking:
            task.cancel()
        if self.entries and self._unfinished:
            self._count_unfinished()
        self.entries.clear()  # They refer back to us, and a cycle would wait for the collector.
        self._on_close(self)

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def usage(self) -> Usage:
        firsts = self.choices[:: self.job.options.n]  # A prompt counts once, whatever n is.
        return Usage(
            prompt=sum(len(choice.prompt) for choice in firsts),
            completion=sum(choice.produced for choice in self.choices),
            cached=sum(choice.cached or 0 for choice in firsts),
        )

    def fail(self, error: Exception) -> None:
        """End it from outside. The reader gets the error after what had already arrived."""
        self._error = self._error or error
        self._journal.withdraw(self.entries)
        self._arrived.set()

    async def read(self, timeout: float | None = None) -> list[Delta]:
        """What has arrived, waiting until something has. Nothing, if `timeout` comes first."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout or None):
                while not (deltas := self._take()):
                    if self._error:
                        raise self._error
                    self._arrived.clear()
                    await self._arrived.wait()
                return deltas
        return []

    def _entry(self, choice: Choice, group: int | None, prompt_ids: list[int]) -> Entry:
        options = self.job.options
        prompt = choice.index // options.n
        sampling, digest = self.job.samplings[prompt], self.job.digests[prompt]
        seed = (sampling.seed + choice.index % options.n) % 2**64
        sampling = msgspec.structs.replace(sampling, seed=seed)
        deliver = partial(self._deliver, choice)
        now = time.monotonic()
        trace = Trace(len(choice.prompt), sampling.max_tokens, arrival.get(now), queued=now)
        return Entry(
            prompt=choice.prompt,
            sampling=sampling,
            digest=digest,
            salt=self.job.salt,
            priority=options.priority,
            deliver=deliver,
            trace=trace,
            pictures=self.job.pictures[prompt],
            group=group,
            prompt_id=prompt_ids[prompt],
            extra=group is not None and choice.index > 0,
        )

    def _deliver(self, choice: Choice, output: Output) -> None:
        self._inbox.append((choice, output, self._metrics.stepped_at))
        self._unread += 1 + (len(output.logprobs.ids) if output.logprobs else 0)
        if self._unread > MAX_UNREAD + len(self.entries):
            self._journal.withdraw(self.entries)
        self._arrived.set()

    def _take(self) -> list[Delta]:
        inbox, self._inbox = self._inbox, []
        paused, self._unread = self._unread > MAX_UNREAD, 0
        deltas, self._checked = self._checked, []
        for checked in deltas:
            self._finish(checked)
        for choice, output, when in inbox:
            try:
                delta = choice.advance(output)
            except RequestError as error:
                self.fail(error)
                break
            if delta:
                entry = self.entries[choice.index]
                self._metrics.advanced(entry.trace, delta.token, output, when)
                if delta.finish_reason:
                    self._journal.withdraw([entry])
                    entry.ended = True
                if not self._hold_for_check(delta):
                    deltas.append(delta)
                    if delta.finish_reason:
                        self._finish(delta)
        if paused and not self._error:
            self._journal.run(self.entries)
        return deltas

    def _hold_for_check(self, delta: Delta) -> bool:
        """A delta that says `stop` is given out only once its choice is known to be valid."""
        if self._final_check is None:
            return False
        self._final_check.add(delta)
        if delta.finish_reason != "stop":
            return False
        task = asyncio.create_task(self._check(self._final_check, delta))
        self._checking.add(task)
        task.add_done_callback(self._checking.discard)
        return True

    async def _check(self, final_check: FinalCheck, delta: Delta) -> None:
        try:
            await final_check.run(delta)
        except Exception as error:  # The reader raises it.
            self.fail(error)
        else:
            self._checked.append(delta)
            self._arrived.set()

    def _finish(self, delta: Delta) -> None:
        assert delta.finish_reason
        self._metrics.finished(self.entries[delta.index].trace, delta.finish_reason)
        self._unfinished -= 1
        if self.finished:
            self._metrics.answered([each.trace for each in self.entries], self.job.options.n)

    def _count_unfinished(self) -> None:
        for choice, output, when in self._inbox:  # Made, though nobody will read them.
            if output.token is not None and not choice.finished:
                trace = self.entries[choice.index].trace
                self._metrics.advanced(trace, output.token, output, when)
        self._inbox.clear()
        self._metrics.endings["error" if self._error else "abort"] += self._unfinished
