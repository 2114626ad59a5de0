"""Trying a grammar out before its request is admitted.

A helper runs one trial at a time, so a crash is that grammar's. Every new grammar first gets a
short turn. One that needs longer moves to a second queue with helpers of its own, so slow grammars
wait only for each other. Each queue is bounded by the CPU time that it is expected to take.
"""

import hashlib
import itertools
import threading
import weakref
from collections import OrderedDict, deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

import msgspec

from stoker.errors import Unavailable
from stoker.grammar.pool import CannotStart, Helper, Pool
from stoker.grammar.protocol import Answer, Exit, Open, Release, shortage
from stoker.messages import Grammar, Guidance, Vocabulary

# CPU seconds, so that a busy machine refuses nothing that an idle one serves.
QUICK_SECONDS = 0.1
TRIAL_SECONDS = 2.0
QUEUE_SECONDS = 8.0  # For each helper.
HELPERS = 2  # For each queue.
MAX_WAITING = 1024
ATTEMPTS = 4  # Of a trial whose helper is lost for no reason of its own.
REMEMBERED = 4096
POLL_SECONDS = 0.005

_TOO_MUCH = "it takes too much time or memory, or is nested too deeply"

Verdict = Future[str | None]


class Checker:
    def __init__(self) -> None:
        self._trials = _Trials()
        weakref.finalize(self, self._trials.close)

    def fault(self, vocabulary: Vocabulary, grammar: Grammar) -> Verdict:
        """Why the grammar is not usable, if it is not. It may also fail with `Unavailable`.

        Equal grammars share one trial, which stops once all of their futures are cancelled.
        """
        key = hashlib.sha256(msgspec.msgpack.encode(grammar)).digest()
        return self._trials.submit(key, Guidance(vocabulary, grammar))


@dataclass(eq=False)
class _Trial:
    key: bytes
    guidance: Guidance
    queue: "_Queue"
    waiters: set[Verdict] = field(default_factory=set)
    attempts: int = 0


@dataclass(eq=False)
class _Queue:
    limit: float
    mean_seconds: float = 0.0  # Of recent trials.
    waiting: deque[_Trial] = field(default_factory=deque)
    helpers: list[Helper] = field(default_factory=list)

    @property
    def overfull(self) -> bool:
        count = len(self.waiting)
        return count > MAX_WAITING or count * self.mean_seconds > QUEUE_SECONDS * HELPERS

    def note(self, seconds: float) -> None:
        self.mean_seconds += (seconds - self.mean_seconds) / 4


class _Trials:
    """Apart from the verdicts and the inbox, its state belongs to its own thread."""

    def __init__(self) -> None:
        self._verdicts: OrderedDict[bytes, str | None] = OrderedDict()
        self._lock = threading.Lock()
        # A waiter that has come, or has been cancelled. None ends the thread.
        self._inbox: SimpleQueue[tuple[bytes, Guidance, Verdict] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._pool, self._numbers = Pool(), itertools.count(1)
        self._quick, self._slow = _Queue(QUICK_SECONDS), _Queue(TRIAL_SECONDS)
        self._trials: dict[bytes, _Trial] = {}
        self._running: dict[Helper, _Trial] = {}

    def submit(self, key: bytes, guidance: Guidance) -> Verdict:
        verdict = Verdict()
        if not self._recall(key, verdict):
            self._start_thread()
            self._inbox.put((key, guidance, verdict))
            verdict.add_done_callback(lambda _: self._inbox.put((key, guidance, verdict)))
        return verdict

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(1)

    def _start_thread(self) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="grammar", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    raise _cannot_check(shortage(error) or str(error)) from None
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
                    self._finish(trial, _cannot_check(shortage(error) or repr(error)))

    def _take(self, key: bytes, guidance: Guidance, verdict: Verdict) -> None:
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
                self._quick.mean_seconds, self._slow.mean_seconds = 0.0, TRIAL_SECONDS / 2
            self._trials[key] = _Trial(key, guidance, self._quick, {verdict})
            self._quick.waiting.append(self._trials[key])

    def _drop(self, trial: _Trial) -> None:
        if trial in trial.queue.waiting:
            trial.queue.waiting.remove(trial)
        for helper in [helper for helper, its in self._running.items() if its is trial]:
            del self._running[helper]
            self._pool.stop(helper)

    def _step(self) -> None:
        for queue in (self._quick, self._slow):
            self._dispatch(queue)
            while queue.overfull:
                # A new grammar may be quick, so room is made for it. A slow one has no such claim.
                trial = queue.waiting.popleft() if queue is self._quick else queue.waiting.pop()
                self._finish(trial, _too_many(len(queue.waiting)))
        for helper, event in self._pool.poll(POLL_SECONDS):
            running = self._running.pop(helper, None)
            if isinstance(event, Exit):
                for queue in (self._quick, self._slow):
                    queue.helpers = [each for each in queue.helpers if each is not helper]
            if running and isinstance(event, Exit):
                self._lost(running, event)
            elif running and isinstance(event, Answer):
                helper.ask(Release(event.sequence))
                if running.queue is self._slow and not self._slow.waiting:
                    self._pool.stop(helper)
                running.queue.note(event.seconds)
                self._remember(running.key, event.refusal)
                self._finish(running, event.refusal)
        self._pool.flush()

    def _dispatch(self, queue: _Queue) -> None:
        while queue.waiting:
            helper = next((h for h in queue.helpers if h.channel and not h.owed), None)
            if helper is None and len(queue.helpers) < HELPERS:
                try:
                    helper = self._pool.start(queue.waiting[0].guidance.vocabulary)
                except CannotStart as error:
                    if not queue.helpers:  # Otherwise it waits for the one that there is.
                        self._finish(queue.waiting.popleft(), _cannot_check(str(error)))
                        continue
                    return
                queue.helpers.append(helper)
            if helper is None:
                return
            # Every other new grammar is the newest, which so need not wait behind a flood.
            number = next(self._numbers)
            newest = queue is self._quick and number % 2 == 0
            trial = queue.waiting.pop() if newest else queue.waiting.popleft()
            self._running[helper] = trial
            helper.ask(Open(number, trial.guidance, queue.limit, trial=True))

    def _lost(self, trial: _Trial, report: Exit) -> None:
        if not (report.overran or report.crashed):
            trial.attempts += 1
            if trial.attempts < ATTEMPTS:
                trial.queue.waiting.appendleft(trial)
            else:
                self._finish(trial, _cannot_check(report.cause))
            return
        trial.queue.note(sum(report.running.values()))
        if trial.queue is self._quick:
            trial.queue = self._slow
            self._slow.waiting.append(trial)
        else:
            self._finish(trial, _TOO_MUCH)  # Not remembered: near the limit, times vary.

    def _finish(self, trial: _Trial, outcome: str | Unavailable | None) -> None:
        del self._trials[trial.key]
        for verdict in trial.waiters:
            _resolve(verdict, outcome)


def _resolve(verdict: Verdict, outcome: str | Unavailable | None) -> None:
    with suppress(InvalidStateError):  # It has just been cancelled.
        if isinstance(outcome, Unavailable):
            verdict.set_exception(outcome)
        else:
            verdict.set_result(outcome)


def _cannot_check(cause: str) -> Unavailable:
    return Unavailable(f"The server cannot check a new grammar now: {cause}.", "Try again later.")


def _too_many(count: int) -> Unavailable:
    return Unavailable(
        f"Too many new grammars are slow to compile, and {count} are waiting.", "Try again later."
    )
