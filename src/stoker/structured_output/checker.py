"""Trying a grammar out before its request is admitted, and validating its reply afterwards.

A helper runs one trial at a time, so a crash is that grammar's. Every new grammar first gets a
short turn. One that needs longer moves to a second queue with helpers of its own, so slow grammars
wait only for each other. Each queue is bounded by the CPU time that it is expected to take.

Validations have two such queues of their own, so that no finished reply waits for a new grammar.
"""

import hashlib
import itertools
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

import msgspec

from stoker.errors import Unavailable
from stoker.ipc.engine_messages import Grammar, StructuredOutputSpec, Vocabulary
from stoker.structured_output.pool import CannotStart, Helper, Pool
from stoker.structured_output.protocol import Answer, Exit, Open, Release, Validate, shortage

# CPU seconds, so that a busy machine refuses nothing that an idle one serves.
QUICK_SECONDS = 0.1
TRIAL_SECONDS = 2.0
QUEUE_SECONDS = 8.0  # For each helper.
HELPERS = 2  # For each queue.
MAX_WAITING = 1024
PIPELINED_VALIDATIONS = (
    32  # For each helper. Every reply has one, and it takes under a millisecond.
)
ATTEMPTS = 4  # Of a trial whose helper is lost for no reason of its own.
REMEMBERED = 4096
POLL_SECONDS = 0.005

_TOO_MUCH = "it takes too much time or memory, or is nested too deeply"
_TOO_MUCH_TO_VALIDATE = (
    "could not be checked against its schema: that takes too much time or memory"
)

Verdict = Future[str | None]


@dataclass(frozen=True)
class _Work:
    key: bytes  # Equal work is done once.
    vocabulary: Vocabulary
    question: Callable[..., Open | Validate]  # Given its number, and its `limit`.
    validation: bool = False


class Checker:
    def __init__(self) -> None:
        self._trials = _Trials()
        weakref.finalize(self, self._trials.close)

    def fault(self, vocabulary: Vocabulary, grammar: Grammar) -> Verdict:
        """Why the grammar is not usable, if it is not. It may also fail with `Unavailable`.

        Equal grammars share one trial, which stops once all of their futures are cancelled.
        """
        key = hashlib.sha256(msgspec.msgpack.encode(grammar)).digest()
        question = partial(Open, guidance=StructuredOutputSpec(vocabulary, grammar), trial=True)
        return self._trials.submit(_Work(key, vocabulary, question))

    def violation(self, vocabulary: Vocabulary, schema: str, text: str) -> Verdict:
        """Why the text is not valid under the JSON schema, if it is not. Otherwise like `fault`."""
        key = hashlib.sha256(msgspec.msgpack.encode((schema, text))).digest()
        question = partial(Validate, schema=schema, text=text)
        return self._trials.submit(_Work(key, vocabulary, question, validation=True))


@dataclass(eq=False)
class _Trial:
    work: _Work
    queue: "_Queue"
    waiters: set[Verdict] = field(default_factory=set)
    attempts: int = 0


@dataclass(eq=False)
class _Queue:
    limit: float
    slower: "_Queue | None" = None  # For the trials that pass the limit.
    depth: int = 1  # How many trials a helper is sent before it has answered.
    mean_seconds: float = 0.0  # Of recent trials.
    dispatched: int = 0
    waiting: deque[_Trial] = field(default_factory=deque)
    helpers: list[Helper] = field(default_factory=list)

    @property
    def overfull(self) -> bool:
        count = len(self.waiting)
        too_many = count > MAX_WAITING * self.depth
        return too_many or count * self.mean_seconds > QUEUE_SECONDS * HELPERS

    def note(self, seconds: float) -> None:
        self.mean_seconds += (seconds - self.mean_seconds) / 4


class _Trials:
    """Apart from the verdicts and the inbox, its state belongs to its own thread."""

    def __init__(self) -> None:
        self._verdicts: OrderedDict[bytes, str | None] = OrderedDict()
        self._lock = threading.Lock()
        # A waiter that has come, or has been cancelled. None ends the thread.
        self._inbox: SimpleQueue[tuple[_Work, Verdict] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._pool, self._numbers = Pool(), itertools.count(1)
        self._slow, slow_validations = _Queue(TRIAL_SECONDS), _Queue(TRIAL_SECONDS)
        self._quick = _Queue(QUICK_SECONDS, self._slow)
        self._validations = _Queue(QUICK_SECONDS, slow_validations, PIPELINED_VALIDATIONS)
        self._queues = (self._validations, self._quick, slow_validations, self._slow)
        self._trials: dict[bytes, _Trial] = {}
        self._running: dict[int, tuple[Helper, _Trial]] = {}  # By its question's number.

    def submit(self, work: _Work) -> Verdict:
        verdict = Verdict()
        if not self._recall(work.key, verdict):
            self._start_thread(work)
            self._inbox.put((work, verdict))
            verdict.add_done_callback(lambda _: self._inbox.put((work, verdict)))
        return verdict

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(1)

    def _start_thread(self, work: _Work) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="grammar", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    raise _cannot_check(work, shortage(error) or str(error)) from None
                self._thread = thread

    def _recall(self, key: bytes, verdict: Verdict) -> bool:
        with self._lock:
            if key not in self._verdicts:
                return False
            self._verdicts.move_to_end(key)
            fault = self._verdicts[key]
        _resolve(verdict, fault)
        return True

    def _remember(self, key: bytes, fault: str | None) -> None:
        with self._lock:
            self._verdicts[key] = fault
            if len(self._verdicts) > REMEMBERED:
                self._verdicts.popitem(last=False)

    def _run(self) -> None:
        while True:
            while not (self._inbox.empty() and (self._trials or self._pool.busy)):
                if (message := self._inbox.get()) is None:
                    self._pool.close()
                    return
                self._take(*message)
            try:
                self._step()
            except Exception as error:  # No request may wait for a thread that has ended.
                for trial in list(self._trials.values()):
                    self._drop(trial)
                    self._finish(trial, _cannot_check(trial.work, shortage(error) or repr(error)))

    def _take(self, work: _Work, verdict: Verdict) -> None:
        key = work.key
        trial = self._trials.get(key)
        if verdict.done():
            if trial:
                trial.waiters.discard(verdict)
            if trial and not trial.waiters:
                self._drop(trial)
                del self._trials[key]
        elif trial:
            trial.waiters.add(verdict)
        elif not self._recall(key, verdict):
            if not self._trials:  # What an earlier flood cost says nothing of this burst.
                for queue in self._queues:
                    queue.mean_seconds = 0.0 if queue.slower else TRIAL_SECONDS / 2
            queue = self._validations if work.validation else self._quick
            self._trials[key] = _Trial(work, queue, {verdict})
            queue.waiting.append(self._trials[key])

    def _drop(self, trial: _Trial) -> None:
        if trial in trial.queue.waiting:
            trial.queue.waiting.remove(trial)
        for number in [number for number, (_, its) in self._running.items() if its is trial]:
            helper, _ = self._running.pop(number)
            if trial.queue.depth == 1:
                self._pool.stop(helper)
            else:  # The others that it was sent would be lost with it.
                helper.ask(Release(number))

    def _step(self) -> None:
        for queue in self._queues:
            self._dispatch(queue)
            while queue.overfull:
                # A new grammar may be quick, so room is made for it. A slow one has no such claim.
                trial = queue.waiting.popleft() if queue.slower else queue.waiting.pop()
                self._finish(trial, _too_many(trial.work, len(queue.waiting)))
        for helper, event in self._pool.poll(POLL_SECONDS):
            if isinstance(event, Exit):
                self._exited(helper, event)
            elif event.sequence in self._running:
                self._answered(helper, event)
        self._pool.flush()

    def _answered(self, helper: Helper, answer: Answer) -> None:
        _, trial = self._running.pop(answer.sequence)
        helper.ask(Release(answer.sequence))
        if not (trial.queue.slower or trial.queue.waiting):
            self._pool.stop(helper)
        trial.queue.note(answer.seconds)
        if not trial.work.validation:
            self._remember(trial.work.key, answer.refusal)
        self._finish(trial, answer.refusal)

    def _exited(self, helper: Helper, report: Exit) -> None:
        for queue in self._queues:
            queue.helpers = [each for each in queue.helpers if each is not helper]
        for number in [number for number, (its, _) in self._running.items() if its is helper]:
            _, trial = self._running.pop(number)
            if trial.queue.depth > 1 and report.running and number not in report.running:
                trial.queue.waiting.appendleft(trial)  # It only waited behind the cause.
            else:
                self._lost(trial, report)

    def _dispatch(self, queue: _Queue) -> None:
        while queue.waiting:
            free = (h for h in queue.helpers if h.channel and len(h.owed) < queue.depth)
            helper = min(free, key=lambda each: len(each.owed), default=None)
            if helper is None and len(queue.helpers) < HELPERS:
                try:
                    helper = self._pool.start(queue.waiting[0].work.vocabulary)
                except CannotStart as error:
                    if not queue.helpers:  # Otherwise it waits for the one that there is.
                        trial = queue.waiting.popleft()
                        self._finish(trial, _cannot_check(trial.work, str(error)))
                        continue
                    return
                queue.helpers.append(helper)
            if helper is None:
                return
            # Every other new grammar is the newest, which so need not wait behind a flood.
            number = next(self._numbers)
            queue.dispatched += 1
            newest = queue is self._quick and queue.dispatched % 2 == 0
            trial = queue.waiting.pop() if newest else queue.waiting.popleft()
            self._running[number] = helper, trial
            helper.ask(trial.work.question(number, limit=queue.limit))

    def _lost(self, trial: _Trial, report: Exit) -> None:
        if not (report.overran or report.crashed):
            trial.attempts += 1
            if trial.attempts < ATTEMPTS:
                trial.queue.waiting.appendleft(trial)
            else:
                self._finish(trial, _cannot_check(trial.work, report.cause))
            return
        trial.queue.note(sum(report.running.values()))
        if trial.queue.slower:
            trial.queue = trial.queue.slower
            trial.queue.waiting.append(trial)
        else:  # Not remembered: near the limit, times vary.
            self._finish(trial, _TOO_MUCH_TO_VALIDATE if trial.work.validation else _TOO_MUCH)

    def _finish(self, trial: _Trial, outcome: str | Unavailable | None) -> None:
        del self._trials[trial.work.key]
        for verdict in trial.waiters:
            _resolve(verdict, outcome)


def _resolve(verdict: Verdict, outcome: str | Unavailable | None) -> None:
    with suppress(InvalidStateError):  # It has just been cancelled.
        if isinstance(outcome, Unavailable):
            verdict.set_exception(outcome)
        else:
            verdict.set_result(outcome)


def _cannot_check(work: _Work, cause: str) -> Unavailable:
    what = "a reply against its schema" if work.validation else "a new grammar"
    return Unavailable(f"The server cannot check {what} now: {cause}.", "Try again later.")


def _too_many(work: _Work, count: int) -> Unavailable:
    what = "replies are slow to validate" if work.validation else "new grammars are slow to compile"
    return Unavailable(f"Too many {what}, and {count} are waiting.", "Try again later.")
