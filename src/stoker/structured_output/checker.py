"""The API server's checks: trial runs of new grammars, and validation of finished outputs.

A trial compiles a grammar and walks it for a few tokens, before its request is admitted. A helper
runs one trial at a time, so a crash identifies the grammar. Every new grammar first runs under a
short CPU limit. One that needs longer moves to a second queue with its own helpers, so slow
grammars wait only for each other. Each queue is bounded by the CPU time that it is expected to
take.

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
from stoker.structured_output.pool import HelperHandle, HelperStartError, MatcherPool
from stoker.structured_output.protocol import (
    HelperExit,
    HelperResponse,
    MatcherInit,
    ReleaseMatcher,
    ValidateOutput,
    describe_shortage,
)

# Limits are in CPU time, so that a busy machine refuses nothing that an idle one serves.
FAST_LIMIT_SECONDS = 0.1
SLOW_LIMIT_SECONDS = 2.0
QUEUE_SECONDS = 8.0  # The most expected work that may wait for each helper.
HELPERS_PER_QUEUE = 2
MAX_WAITING = 1024
# Validations in flight on one helper. Every reply needs one, and it takes under a millisecond.
PIPELINED_VALIDATIONS = 32
MAX_ATTEMPTS = 4  # For a check whose helper exits through no fault of the check.
RESULT_CACHE_SIZE = 4096
POLL_SECONDS = 0.005

_GRAMMAR_TOO_COSTLY = "it takes too much time or memory, or is nested too deeply"
_VALIDATION_TOO_COSTLY = (
    "could not be checked against its schema: that takes too much time or memory"
)

CheckResult = Future[str | None]


@dataclass(frozen=True)
class _CheckSpec:
    """A trial or a validation to run."""

    key: bytes  # Checks with the same key run once.
    vocabulary: Vocabulary
    # Takes a matcher id and `cpu_limit_seconds`.
    make_request: Callable[..., MatcherInit | ValidateOutput]
    is_validation: bool = False


class GrammarChecker:
    """Checks grammars and outputs in helper processes. Any thread may call it."""

    def __init__(self) -> None:
        self._scheduler = _CheckScheduler()
        weakref.finalize(self, self._scheduler.close)

    def check_grammar(self, vocabulary: Vocabulary, grammar: Grammar) -> CheckResult:
        """Return a future for the reason why a grammar is not usable, or None if it is.

        The future may also fail with `Unavailable`. Equal grammars share one trial, which stops
        once all of their futures are cancelled.
        """
        key = hashlib.sha256(msgspec.msgpack.encode(grammar)).digest()
        make_request = partial(
            MatcherInit, spec=StructuredOutputSpec(vocabulary, grammar), is_trial=True
        )
        return self._scheduler.submit(_CheckSpec(key, vocabulary, make_request))

    def validate_output(self, vocabulary: Vocabulary, schema: str, text: str) -> CheckResult:
        """Return a future for the reason why a text fails a JSON schema, or None if it passes.

        Overload, sharing and cancellation are handled as for grammars.
        """
        key = hashlib.sha256(msgspec.msgpack.encode((schema, text))).digest()
        make_request = partial(ValidateOutput, schema=schema, text=text)
        return self._scheduler.submit(_CheckSpec(key, vocabulary, make_request, is_validation=True))


@dataclass(eq=False)
class _Check:
    """A queued or running check, with the futures that wait for its result."""

    spec: _CheckSpec
    queue: "_Queue"
    waiters: set[CheckResult] = field(default_factory=set)
    num_attempts: int = 0


@dataclass(eq=False)
class _Queue:
    """The checks that wait to run under one CPU limit, and the helpers that serve them."""

    cpu_limit_seconds: float
    slow_queue: "_Queue | None" = None  # Takes the checks that exceed this queue's limit.
    pipeline_depth: int = 1  # How many checks one helper may have in flight.
    mean_seconds: float = 0.0  # The moving average of recent checks' CPU time.
    num_dispatched: int = 0
    waiting: deque[_Check] = field(default_factory=deque)
    helpers: list[HelperHandle] = field(default_factory=list)

    @property
    def is_overfull(self) -> bool:
        count = len(self.waiting)
        too_many = count > MAX_WAITING * self.pipeline_depth
        return too_many or count * self.mean_seconds > QUEUE_SECONDS * HELPERS_PER_QUEUE

    def record_duration(self, seconds: float) -> None:
        """Update the moving average of a check's CPU time."""
        self.mean_seconds += (seconds - self.mean_seconds) / 4


class _CheckScheduler:
    """Queues checks and dispatches them to helpers, on a background thread.

    Only the result cache and the inbox are shared with other threads.
    """

    def __init__(self) -> None:
        self._cache: OrderedDict[bytes, str | None] = OrderedDict()
        self._lock = threading.Lock()
        # Futures that are new or done. None ends the thread.
        self._inbox: SimpleQueue[tuple[_CheckSpec, CheckResult] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._pool = MatcherPool()
        self._matcher_ids = itertools.count(1)
        self._slow_trials = _Queue(SLOW_LIMIT_SECONDS)
        slow_validations = _Queue(SLOW_LIMIT_SECONDS)
        self._fast_trials = _Queue(FAST_LIMIT_SECONDS, self._slow_trials)
        self._validations = _Queue(FAST_LIMIT_SECONDS, slow_validations, PIPELINED_VALIDATIONS)
        self._queues = (self._validations, self._fast_trials, slow_validations, self._slow_trials)
        self._checks: dict[bytes, _Check] = {}
        self._running: dict[int, tuple[HelperHandle, _Check]] = {}  # By matcher id.

    def submit(self, spec: _CheckSpec) -> CheckResult:
        result = CheckResult()
        if not self._resolve_from_cache(spec.key, result):
            self._start_thread(spec)
            self._inbox.put((spec, result))
            result.add_done_callback(lambda _: self._inbox.put((spec, result)))
        return result

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(1)

    def _start_thread(self, spec: _CheckSpec) -> None:
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="grammar", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    raise _unavailable_error(spec, describe_shortage(error) or str(error)) from None
                self._thread = thread

    def _resolve_from_cache(self, key: bytes, result: CheckResult) -> bool:
        """Resolve a future from the result cache, and return whether there was an entry."""
        with self._lock:
            if key not in self._cache:
                return False
            self._cache.move_to_end(key)
            error_message = self._cache[key]
        _resolve(result, error_message)
        return True

    def _cache_result(self, key: bytes, error_message: str | None) -> None:
        with self._lock:
            self._cache[key] = error_message
            if len(self._cache) > RESULT_CACHE_SIZE:
                self._cache.popitem(last=False)

    def _run(self) -> None:
        while True:
            while not (self._inbox.empty() and (self._checks or self._pool.is_busy)):
                if (message := self._inbox.get()) is None:
                    self._pool.close()
                    return
                self._update_waiter(*message)
            try:
                self._step()
            except Exception as error:  # Fail the checks, so that none waits for a dead thread.
                for check in list(self._checks.values()):
                    self._cancel(check)
                    cause = describe_shortage(error) or repr(error)
                    self._finish(check, _unavailable_error(check.spec, cause))

    def _update_waiter(self, spec: _CheckSpec, result: CheckResult) -> None:
        """Add a future to its check or, if it is done, remove it. An unwanted check stops."""
        key = spec.key
        check = self._checks.get(key)
        if result.done():
            if check:
                check.waiters.discard(result)
            if check and not check.waiters:
                self._cancel(check)
                del self._checks[key]
        elif check:
            check.waiters.add(result)
        elif not self._resolve_from_cache(key, result):
            if not self._checks:  # The cost of an earlier burst does not predict this one.
                for queue in self._queues:
                    queue.mean_seconds = 0.0 if queue.slow_queue else SLOW_LIMIT_SECONDS / 2
            queue = self._validations if spec.is_validation else self._fast_trials
            self._checks[key] = _Check(spec, queue, {result})
            queue.waiting.append(self._checks[key])

    def _cancel(self, check: _Check) -> None:
        """Take a check out of its queue, or stop it if it is running."""
        if check in check.queue.waiting:
            check.queue.waiting.remove(check)
        matcher_ids = [key for key, (_, owner) in self._running.items() if owner is check]
        for matcher_id in matcher_ids:
            helper, _ = self._running.pop(matcher_id)
            if check.queue.pipeline_depth == 1:
                self._pool.stop(helper)
            else:  # Stopping the helper would lose its other checks.
                helper.send(ReleaseMatcher(matcher_id))

    def _step(self) -> None:
        """Dispatch waiting checks, shed those that do not fit, and handle the pool's events."""
        for queue in self._queues:
            self._dispatch(queue)
            while queue.is_overfull:
                # A fast queue sheds its oldest check, since a new one may well be fast. A slow
                # queue sheds its newest.
                check = queue.waiting.popleft() if queue.slow_queue else queue.waiting.pop()
                self._finish(check, _queue_full_error(check.spec, len(queue.waiting)))
        for helper, event in self._pool.poll(POLL_SECONDS):
            if isinstance(event, HelperExit):
                self._handle_helper_exit(helper, event)
            elif event.matcher_id in self._running:
                self._handle_response(helper, event)
        self._pool.flush()

    def _handle_response(self, helper: HelperHandle, response: HelperResponse) -> None:
        _, check = self._running.pop(response.matcher_id)
        helper.send(ReleaseMatcher(response.matcher_id))
        if not (check.queue.slow_queue or check.queue.waiting):
            self._pool.stop(helper)
        check.queue.record_duration(response.cpu_seconds)
        if not check.spec.is_validation:
            self._cache_result(check.spec.key, response.error_message)
        self._finish(check, response.error_message)

    def _handle_helper_exit(self, helper: HelperHandle, report: HelperExit) -> None:
        for queue in self._queues:
            queue.helpers = [each for each in queue.helpers if each is not helper]
        matcher_ids = [key for key, (owner, _) in self._running.items() if owner is helper]
        for matcher_id in matcher_ids:
            _, check = self._running.pop(matcher_id)
            is_bystander = bool(report.running) and matcher_id not in report.running
            if check.queue.pipeline_depth > 1 and is_bystander:
                check.queue.waiting.appendleft(check)  # It was only queued behind the cause.
            else:
                self._retry_or_fail(check, report)

    def _dispatch(self, queue: _Queue) -> None:
        """Send a queue's waiting checks to its helpers, and start helpers as needed."""
        while queue.waiting:
            free = (
                h for h in queue.helpers if h.channel and len(h.pending_ids) < queue.pipeline_depth
            )
            helper = min(free, key=lambda each: len(each.pending_ids), default=None)
            if helper is None and len(queue.helpers) < HELPERS_PER_QUEUE:
                try:
                    helper = self._pool.start(queue.waiting[0].spec.vocabulary)
                except HelperStartError as error:
                    if not queue.helpers:  # Otherwise it waits for an existing helper.
                        check = queue.waiting.popleft()
                        self._finish(check, _unavailable_error(check.spec, str(error)))
                        continue
                    return
                queue.helpers.append(helper)
            if helper is None:
                return
            # Take the newest grammar every other time, so that it need not wait out a burst.
            matcher_id = next(self._matcher_ids)
            queue.num_dispatched += 1
            takes_newest = queue is self._fast_trials and queue.num_dispatched % 2 == 0
            check = queue.waiting.pop() if takes_newest else queue.waiting.popleft()
            self._running[matcher_id] = helper, check
            helper.send(
                check.spec.make_request(matcher_id, cpu_limit_seconds=queue.cpu_limit_seconds)
            )

    def _retry_or_fail(self, check: _Check, report: HelperExit) -> None:
        """Handle a check whose helper exited: retry it, move it to the slow queue or fail it."""
        if not (report.timed_out_id or report.has_crashed):
            check.num_attempts += 1
            if check.num_attempts < MAX_ATTEMPTS:
                check.queue.waiting.appendleft(check)
            else:
                self._finish(check, _unavailable_error(check.spec, report.cause))
            return
        check.queue.record_duration(sum(report.running.values()))
        if check.queue.slow_queue:
            check.queue = check.queue.slow_queue
            check.queue.waiting.append(check)
        else:  # Not cached, since CPU times near the limit vary.
            self._finish(
                check, _VALIDATION_TOO_COSTLY if check.spec.is_validation else _GRAMMAR_TOO_COSTLY
            )

    def _finish(self, check: _Check, outcome: str | Unavailable | None) -> None:
        del self._checks[check.spec.key]
        for result in check.waiters:
            _resolve(result, outcome)


def _resolve(result: CheckResult, outcome: str | Unavailable | None) -> None:
    with suppress(InvalidStateError):  # It has just been cancelled.
        if isinstance(outcome, Unavailable):
            result.set_exception(outcome)
        else:
            result.set_result(outcome)


def _unavailable_error(spec: _CheckSpec, cause: str) -> Unavailable:
    what = "a reply against its schema" if spec.is_validation else "a new grammar"
    return Unavailable(f"The server cannot check {what} now: {cause}.", "Try again later.")


def _queue_full_error(spec: _CheckSpec, count: int) -> Unavailable:
    what = (
        "replies are slow to validate" if spec.is_validation else "new grammars are slow to compile"
    )
    return Unavailable(f"Too many {what}, and {count} are waiting.", "Try again later.")
