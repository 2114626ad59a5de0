"""A helper process, which holds the matchers of many sequences.

One thread answers quick questions in order. llguidance releases the GIL to compile and to compute a
mask, so a question that turns out slow keeps its thread, and another thread takes over the queue.
A thread cannot be stopped, so one that passes its CPU limit ends the process. What each thread was
doing is in memory that the fork server reads afterwards, as it does after a crash.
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
from dataclasses import dataclass
from typing import NoReturn

from stoker import system
from stoker.ipc.channel import BufferedChannel, ChannelClosed, wait_readable
from stoker.structured_output import matching
from stoker.structured_output.compiler import Compiler
from stoker.structured_output.cursor import Cursor
from stoker.structured_output.protocol import (
    Advance,
    Answer,
    Open,
    Question,
    Questions,
    Release,
    Unusable,
    Validate,
)
from stoker.structured_output.schema import validation

# All times are CPU time, so that a busy machine refuses nothing that an idle one serves.
SLOW_SECONDS = 0.01
BLOCKING_SECONDS = 0.05
GIL_SECONDS = 5.0  # For as long as the GIL is held no limit can be checked, so the kernel has one.
TICK_SECONDS = 0.005
IDLE_SECONDS = 3600
OPENING_THREADS = 8
SLOW_THREADS = 2  # For sequences whose last mask was slow.
THREADS = 24
STACK_BYTES = 8 << 20
# Freed memory is seldom given back, so a helper that grew by this much ends once it is empty.
RECYCLE_KIB = 256 << 10

# Exit statuses.
DONE, OVERLOADED, NO_THREAD, NO_MEMORY = 0, 70, 71, 72


class Activity:
    """The sequence of each thread and its CPU seconds, in memory that outlives the helper."""

    def __init__(self) -> None:
        self._words = memoryview(mmap.mmap(-1, 8 * (2 * THREADS + 1))).cast("d")

    def record(self, thread: int, sequence: int, seconds: float = 0.0) -> None:
        self._words[2 * thread], self._words[2 * thread + 1] = sequence, seconds

    def record_overrun(self, sequence: int) -> None:
        self._words[-1] = sequence

    @property
    def running(self) -> dict[int, float]:
        pairs = zip(self._words[:-1:2], self._words[1::2], strict=True)
        return {int(sequence): seconds for sequence, seconds in pairs if sequence}

    @property
    def overran(self) -> int:
        return int(self._words[-1])


@dataclass(slots=True)
class _Sequence:
    grammar: int  # A hash.
    limit: float
    cursor: Cursor | None = None
    slow: bool = False


@dataclass(slots=True, eq=False)
class _Task:
    question: Open | Advance | Validate
    sequence: _Sequence
    queue: "deque[_Task]"
    clock: int = 0  # Its thread's.
    began: float = 0.0
    timed_from: float = 0.0
    slow: bool = False

    def restart_timer(self) -> None:
        self.timed_from = time.clock_gettime(self.clock)


class Helper:
    def __init__(
        self, connection: socket.socket, compiler: Compiler | str, activity: Activity
    ) -> None:
        """In place of a compiler, it may be given the reason why there is none."""
        self._channel = BufferedChannel[Questions](connection, Questions)
        self._compiler, self._activity = compiler, activity
        self._sequences: dict[int, _Sequence] = {}
        self._quick, self._opening, self._slow = deque[_Task](), deque[_Task](), deque[_Task]()
        self._running: dict[int, _Task] = {}  # By thread.
        self._changed = threading.Condition(threading.Lock())
        self._threads = 0
        self._size = _peak_kib()
        self._gil_seconds = GIL_SECONDS

    def serve(self) -> NoReturn:
        """The main thread reads questions and watches the others' clocks."""
        threading.stack_size(STACK_BYTES)
        sys.setswitchinterval(0.0005)  # Translating a large grammar is Python.
        while True:
            signal.setitimer(signal.ITIMER_PROF, self._gil_seconds)
            with self._changed:
                self._check_clocks()
                self._wake_thread()
                busy = self._running or self._quick or self._opening or self._slow
            if not wait_readable([self._channel], TICK_SECONDS if busy else IDLE_SECONDS):
                continue
            try:
                questions = [
                    q for batch in self._channel.receive_pending() for q in batch.questions
                ]
            except ChannelClosed:
                os._exit(DONE)
            with self._changed:
                for question in questions:
                    self._take(question)

    def _take(self, question: Question) -> None:
        if isinstance(question, Release):
            self._forget(question.sequence)
        elif isinstance(question, Open):
            self._gil_seconds = GIL_SECONDS
            self._open(question, hash(question.guidance.grammar))
        elif isinstance(question, Validate):
            # Python's regular expressions keep the GIL, and may backtrack without end.
            self._gil_seconds = min(question.limit, GIL_SECONDS)
            self._open(question, 0)  # As if of one grammar, so that they run in turn.
        else:
            sequence = self._sequences[question.sequence]
            queue = self._slow if sequence.slow else self._quick
            queue.append(_Task(question, sequence, queue))

    def _open(self, question: Open | Validate, grammar: int) -> None:
        self._sequences[question.sequence] = sequence = _Sequence(grammar, question.limit)
        self._opening.append(_Task(question, sequence, self._opening))

    def _forget(self, number: int) -> None:
        sequence = self._sequences.pop(number, None)
        for queue in (self._quick, self._opening, self._slow):
            for task in [task for task in queue if task.sequence is sequence]:
                queue.remove(task)
        if not self._sequences and _peak_kib() - self._size > RECYCLE_KIB:
            os._exit(DONE)

    def _check_clocks(self) -> None:
        for thread, task in self._running.items():
            now = time.clock_gettime(task.clock)
            task.slow = now - task.began > SLOW_SECONDS
            self._activity.record(thread, task.question.sequence, now - task.began)
            if now - task.timed_from > task.sequence.limit:
                self._activity.record_overrun(task.question.sequence)
                self._give_up()
        if len(self._running) == THREADS and self._next_task():
            self._give_up()

    def _give_up(self) -> NoReturn:
        for thread, task in self._running.items():
            if not task.slow:
                self._activity.record(thread, 0)
        os._exit(OVERLOADED)

    def _next_task(self) -> _Task | None:
        """Sequences of one grammar tend to turn slow together, so they wait for each other."""
        running = self._running.values()
        if self._quick:
            started = [task for task in running if task.queue is self._quick]
            if all(task.slow for task in started) and (task := _unlike(self._quick, started)):
                return task
        if self._opening:
            started = [task for task in running if task.queue is self._opening]
            if len(started) < OPENING_THREADS and (task := _unlike(self._opening, started)):
                return task
        if self._slow and sum(task.queue is self._slow for task in running) < SLOW_THREADS:
            return self._slow[0]
        return None

    def _wake_thread(self) -> None:
        if not self._next_task():
            return
        if self._threads > len(self._running):
            self._changed.notify()
        elif self._threads < THREADS:
            try:
                threading.Thread(target=self._work, args=[self._threads], daemon=True).start()
                self._threads += 1
            except RuntimeError:
                if not self._threads:  # Otherwise those that there are take turns.
                    os._exit(NO_THREAD)

    def _work(self, thread: int) -> NoReturn:
        clock = _thread_clock()
        try:
            while True:
                self._run(thread, clock)
        except MemoryError:
            os._exit(NO_MEMORY)
        finally:
            os._exit(NO_THREAD)  # The channel found none for a long message.

    def _run(self, thread: int, clock: int) -> None:
        with self._changed:
            while not (task := self._next_task()):
                self._changed.wait()
            task.queue.remove(task)
            task.clock = clock
            task.began = task.timed_from = time.clock_gettime(clock)
            self._running[thread] = task
            self._activity.record(thread, task.question.sequence)
            if self._opening or self._slow or task.queue is not self._quick:
                self._wake_thread()
        answer = self._answer(task)
        answer.seconds = time.clock_gettime(clock) - task.began
        if task.queue is not self._opening:
            task.sequence.slow = answer.seconds > SLOW_SECONDS
        self._channel.send_nowait(answer)
        with self._changed:
            del self._running[thread]
            self._activity.record(thread, 0)

    def _answer(self, task: _Task) -> Answer:
        question, sequence = task.question, task.sequence
        answer = Answer(question.sequence)
        try:
            if isinstance(question, Validate):
                validation.validate(question.schema, question.text)
            elif isinstance(self._compiler, str):
                raise Unusable(self._compiler)
            elif isinstance(question, Advance):
                assert sequence.cursor
                answer.masks = matching.advance(sequence.cursor, question)
            elif question.trial:
                matching.try_out(self._compiler, question)
            else:
                sequence.cursor = matching.open_cursor(self._compiler, question, task.restart_timer)
                answer.masks = [sequence.cursor.mask()]
        except Unusable as error:
            answer.refusal = str(error).encode(errors="replace").decode()
        except MemoryError:
            raise
        except BaseException as error:  # A Rust panic is no Exception.
            answer.refusal = f"llguidance failed on it with {type(error).__name__}"
        if sequence.cursor:
            answer.blocking = sequence.cursor.longest_push > BLOCKING_SECONDS
        return answer


def _unlike(queue: deque[_Task], started: list[_Task]) -> _Task | None:
    grammars = {task.sequence.grammar for task in started}
    return next((task for task in queue if task.sequence.grammar not in grammars), None)


def _thread_clock() -> int:
    if system.LINUX:
        return time.pthread_getcpuclockid(threading.get_ident())
    return time.CLOCK_PROCESS_CPUTIME_ID


def _peak_kib() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if system.LINUX else peak >> 10
