"""A grammar helper process, which holds the matchers of many sequences.

One thread serves fast requests in order. llguidance releases the GIL to compile and to compute a
bitmask, so a request that turns out slow keeps its thread while another thread takes over the
queue. A thread cannot be interrupted, so one that exceeds its CPU limit ends the process. Each
thread's work is recorded in shared memory, which the fork server reads after such an exit or a
crash.
"""

import mmap
import os
import resource
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

from stoker import system
from stoker.ipc.channel import BufferedChannel, ChannelClosed, wait_readable
from stoker.structured_output.compiler import GrammarCompiler
from stoker.structured_output.grammar_state import GrammarState
from stoker.structured_output.protocol import (
    AcceptTokens,
    GrammarError,
    HelperRequest,
    HelperRequestBatch,
    HelperResponse,
    MatcherInit,
    ReleaseMatcher,
    TokenBitmask,
    ValidateOutput,
)
from stoker.structured_output.schema import validation

# All times are CPU time, so that a busy machine refuses nothing that an idle one serves.
SLOW_SECONDS = 0.01
BLOCKING_SECONDS = 0.05
# No limit can be checked while the GIL is held, so a kernel timer enforces this one.
GIL_SECONDS = 5.0
TICK_SECONDS = 0.005
IDLE_SECONDS = 3600
MAX_INIT_THREADS = 8
MAX_SLOW_THREADS = 2  # For matchers whose last bitmask was slow.
MAX_THREADS = 24
TRIAL_TOKENS = 16
STACK_BYTES = 8 << 20
# Freed memory is seldom returned to the OS, so a helper that grew this much exits once it is empty.
RECYCLE_KIB = 256 << 10

# Exit statuses.
EXIT_DONE = 0
EXIT_OVERLOADED = 70
EXIT_NO_THREAD = 71
EXIT_NO_MEMORY = 72


class Activity:
    """Each thread's matcher id and CPU seconds, in shared memory that outlives the helper."""

    def __init__(self) -> None:
        self._slots = memoryview(mmap.mmap(-1, 8 * (2 * MAX_THREADS + 1))).cast("d")

    def record(self, thread: int, matcher_id: int, seconds: float = 0.0) -> None:
        """Record the matcher that a thread is working on. An id of zero means none."""
        self._slots[2 * thread] = matcher_id
        self._slots[2 * thread + 1] = seconds

    def record_timeout(self, matcher_id: int) -> None:
        self._slots[-1] = matcher_id

    @property
    def running(self) -> dict[int, float]:
        """The CPU seconds of the requests in progress, by matcher id."""
        pairs = zip(self._slots[:-1:2], self._slots[1::2], strict=True)
        return {int(matcher_id): seconds for matcher_id, seconds in pairs if matcher_id}

    @property
    def timed_out_id(self) -> int:
        """The id of the matcher that exceeded its CPU limit, or zero."""
        return int(self._slots[-1])


@dataclass(slots=True)
class _MatcherEntry:
    """What a helper keeps for one matcher id."""

    grammar_hash: int
    cpu_limit_seconds: float
    state: GrammarState | None = None
    is_slow: bool = False


@dataclass(slots=True, eq=False)
class _Task:
    """One request, queued or running. Its times are on its thread's CPU clock."""

    request: MatcherInit | AcceptTokens | ValidateOutput
    entry: _MatcherEntry
    queue: "deque[_Task]"
    clock: int = 0  # The id of its thread's CPU clock.
    start_time: float = 0.0
    timer_start_time: float = 0.0
    is_slow: bool = False

    def restart_timer(self) -> None:
        self.timer_start_time = time.clock_gettime(self.clock)


class Helper:
    """Serves one connection's requests on a pool of threads, under CPU time limits."""

    def __init__(
        self, connection: socket.socket, compiler: GrammarCompiler | str, activity: Activity
    ) -> None:
        """If the tokenizer could not be loaded, `compiler` is the error message."""
        self._channel = BufferedChannel[HelperRequestBatch](connection, HelperRequestBatch)
        self._compiler = compiler
        self._activity = activity
        self._entries: dict[int, _MatcherEntry] = {}
        self._fast_queue = deque[_Task]()
        self._init_queue = deque[_Task]()
        self._slow_queue = deque[_Task]()
        self._running: dict[int, _Task] = {}  # By thread.
        self._changed = threading.Condition(threading.Lock())
        self._num_threads = 0
        self._initial_peak_kib = _peak_kib()
        self._gil_seconds = GIL_SECONDS

    def serve(self) -> NoReturn:
        """Run the main thread, which reads requests and watches the other threads' CPU time."""
        threading.stack_size(STACK_BYTES)
        # Translating a large grammar runs Python code, which must not starve the other threads.
        sys.setswitchinterval(0.0005)
        while True:
            signal.setitimer(signal.ITIMER_PROF, self._gil_seconds)
            with self._changed:
                self._enforce_cpu_limits()
                self._wake_thread()
                is_busy = self._running or self._fast_queue or self._init_queue or self._slow_queue
            if not wait_readable([self._channel], TICK_SECONDS if is_busy else IDLE_SECONDS):
                continue
            try:
                requests = [
                    each for batch in self._channel.receive_pending() for each in batch.requests
                ]
            except ChannelClosed:
                os._exit(EXIT_DONE)
            with self._changed:
                for request in requests:
                    self._enqueue(request)

    def _enqueue(self, request: HelperRequest) -> None:
        if isinstance(request, ReleaseMatcher):
            self._release(request.matcher_id)
        elif isinstance(request, MatcherInit):
            self._gil_seconds = GIL_SECONDS
            self._enqueue_init(request, hash(request.spec.grammar))
        elif isinstance(request, ValidateOutput):
            # Python's regular expressions hold the GIL, and may backtrack without end.
            self._gil_seconds = min(request.cpu_limit_seconds, GIL_SECONDS)
            # They share one grammar hash, so that they run one at a time.
            self._enqueue_init(request, 0)
        else:
            entry = self._entries[request.matcher_id]
            queue = self._slow_queue if entry.is_slow else self._fast_queue
            queue.append(_Task(request, entry, queue))

    def _enqueue_init(self, request: MatcherInit | ValidateOutput, grammar_hash: int) -> None:
        entry = _MatcherEntry(grammar_hash, request.cpu_limit_seconds)
        self._entries[request.matcher_id] = entry
        self._init_queue.append(_Task(request, entry, self._init_queue))

    def _release(self, matcher_id: int) -> None:
        entry = self._entries.pop(matcher_id, None)
        for queue in (self._fast_queue, self._init_queue, self._slow_queue):
            for task in [task for task in queue if task.entry is entry]:
                queue.remove(task)
        if not self._entries and _peak_kib() - self._initial_peak_kib > RECYCLE_KIB:
            os._exit(EXIT_DONE)

    def _enforce_cpu_limits(self) -> None:
        for thread, task in self._running.items():
            now = time.clock_gettime(task.clock)
            task.is_slow = now - task.start_time > SLOW_SECONDS
            self._activity.record(thread, task.request.matcher_id, now - task.start_time)
            if now - task.timer_start_time > task.entry.cpu_limit_seconds:
                self._activity.record_timeout(task.request.matcher_id)
                self._exit_overloaded()
        if len(self._running) == MAX_THREADS and self._next_task():
            self._exit_overloaded()

    def _exit_overloaded(self) -> NoReturn:
        """Exit, and leave only the slow tasks on record as possible causes."""
        for thread, task in self._running.items():
            if not task.is_slow:
                self._activity.record(thread, 0)
        os._exit(EXIT_OVERLOADED)

    def _next_task(self) -> _Task | None:
        """Choose the task to start next, if any may start.

        Sequences with the same grammar tend to turn slow together, so they wait for each other.
        """
        running = self._running.values()
        if self._fast_queue:
            started = [task for task in running if task.queue is self._fast_queue]
            task = (
                _first_of_another_grammar(self._fast_queue, started)
                if all(each.is_slow for each in started)
                else None
            )
            if task:
                return task
        if self._init_queue:
            started = [task for task in running if task.queue is self._init_queue]
            if len(started) < MAX_INIT_THREADS and (
                task := _first_of_another_grammar(self._init_queue, started)
            ):
                return task
        if self._slow_queue:
            started = [task for task in running if task.queue is self._slow_queue]
            if len(started) < MAX_SLOW_THREADS:
                return self._slow_queue[0]
        return None

    def _wake_thread(self) -> None:
        """Wake an idle thread, or start a new one, if a task is ready to run."""
        if not self._next_task():
            return
        if self._num_threads > len(self._running):
            self._changed.notify()
        elif self._num_threads < MAX_THREADS:
            try:
                threading.Thread(
                    target=self._thread_loop, args=[self._num_threads], daemon=True
                ).start()
                self._num_threads += 1
            except RuntimeError:
                if not self._num_threads:  # Otherwise the existing threads share the work.
                    os._exit(EXIT_NO_THREAD)

    def _thread_loop(self, thread: int) -> NoReturn:
        clock = _thread_clock()
        try:
            while True:
                self._run_next_task(thread, clock)
        except MemoryError:
            os._exit(EXIT_NO_MEMORY)
        finally:
            os._exit(EXIT_NO_THREAD)  # The channel could not start a thread for a long message.

    def _run_next_task(self, thread: int, clock: int) -> None:
        with self._changed:
            while not (task := self._next_task()):
                self._changed.wait()
            task.queue.remove(task)
            task.clock = clock
            task.start_time = task.timer_start_time = time.clock_gettime(clock)
            self._running[thread] = task
            self._activity.record(thread, task.request.matcher_id)
            if self._init_queue or self._slow_queue or task.queue is not self._fast_queue:
                self._wake_thread()
        response = self._respond(task)
        response.cpu_seconds = time.clock_gettime(clock) - task.start_time
        if task.queue is not self._init_queue:
            task.entry.is_slow = response.cpu_seconds > SLOW_SECONDS
        self._channel.send_nowait(response)
        with self._changed:
            del self._running[thread]
            self._activity.record(thread, 0)

    def _respond(self, task: _Task) -> HelperResponse:
        request = task.request
        entry = task.entry
        response = HelperResponse(request.matcher_id)
        try:
            if isinstance(request, ValidateOutput):
                validation.validate(request.schema, request.text)
            elif isinstance(self._compiler, str):
                raise GrammarError(self._compiler)
            elif isinstance(request, AcceptTokens):
                assert entry.state
                response.masks = _accept_tokens(entry.state, request)
                if not request.draft_tokens:
                    response.forced_tokens = entry.state.forced_tokens(response.masks[0])
            elif request.is_trial:
                _run_trial(self._compiler, request)
            else:
                entry.state = _init_state(self._compiler, request, task.restart_timer)
                response.masks = [entry.state.next_bitmask()]
        except GrammarError as error:
            response.error_message = str(error).encode(errors="replace").decode()
        except MemoryError:
            raise
        except BaseException as error:  # A Rust panic is not an `Exception`.
            response.error_message = f"llguidance failed on it with {type(error).__name__}"
        if entry.state:
            response.is_blocking = entry.state.max_gil_seconds > BLOCKING_SECONDS
        return response


def _init_state(
    compiler: GrammarCompiler, request: MatcherInit, restart_timer: Callable[[], None]
) -> GrammarState:
    """Build a grammar state and replay the output so far.

    The CPU limit applies to each token, so that an output of any length can be replayed.
    """
    state = GrammarState(compiler, request.spec)
    for token in request.output_token_ids:
        restart_timer()
        state.accept_token(token)
    restart_timer()
    return state


def _run_trial(compiler: GrammarCompiler, request: MatcherInit) -> None:
    """Compile a grammar and walk it for TRIAL_TOKENS tokens, raising if it fails.

    llguidance builds its automata lazily, so most blow-ups come after the first token.
    """
    state = GrammarState(compiler, request.spec)
    eos_bits = int.from_bytes(compiler.eos_bitmask, "little")
    compiler.clear_cache()  # The checker caches the result, so this grammar will not come again.
    for _ in range(TRIAL_TOKENS):
        non_eos_bits = int.from_bytes(state.next_bitmask().bits, "little") & ~eos_bits
        if not non_eos_bits:
            return
        state.accept_token(non_eos_bits.bit_length() - 1)
    state.next_bitmask()


def _accept_tokens(state: GrammarState, request: AcceptTokens) -> list[TokenBitmask]:
    """Accept a request's tokens, and return the bitmasks after them and after each draft token."""
    for token in request.tokens:
        state.accept_token(token)
    masks = [state.next_bitmask()]
    draft_state = state.clone() if request.draft_tokens else state
    # A failure after a draft token is not the sequence's, as the token may be rejected.
    with suppress(GrammarError):
        for draft_token in request.draft_tokens:
            if not _can_continue_with(masks[-1], draft_token):
                break
            draft_state.accept_token(draft_token)
            masks.append(draft_state.next_bitmask())
    return masks


def _can_continue_with(mask: TokenBitmask, token: int) -> bool:
    if mask.must_stop:
        return False
    if not mask.bits:
        return True
    byte, bit = divmod(token, 8)
    return byte < len(mask.bits) and bool(mask.bits[byte] & (1 << bit))


def _first_of_another_grammar(queue: deque[_Task], started: list[_Task]) -> _Task | None:
    """Return the first queued task whose grammar differs from those of all `started` tasks."""
    grammars = {task.entry.grammar_hash for task in started}
    return next((task for task in queue if task.entry.grammar_hash not in grammars), None)


def _thread_clock() -> int:
    if system.LINUX:
        return time.pthread_getcpuclockid(threading.get_ident())
    return time.CLOCK_PROCESS_CPUTIME_ID


def _peak_kib() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if system.LINUX else peak >> 10
