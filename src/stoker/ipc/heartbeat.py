"""A process's heartbeat, in an anonymous file that the supervisor can read even after its death.

The file is an array of 64-bit words: a progress counter, the phase, the ranks that the process
waits for, and the token ranges of the steps in flight. Any stack dump follows the array. The last
two words go the other way: they tell an API server how many log lines and incident files the
supervisor has dropped, for its metrics.
"""

import faulthandler
import mmap
import os
import signal
import threading
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from stoker import system
from stoker.ipc.control_messages import HeartbeatState, InFlightRange

# The longest that an idle process may sleep before it ticks its heartbeat.
IDLE_TICK_SECONDS = 0.4
# Makes a process dump its stack. Operators' tools do not send it, and by default it is ignored.
STACK_SIGNAL = signal.SIGURG

_WORD_BYTES = 8
_NUM_WORDS = 1 << 16
_ARRAY_BYTES = _NUM_WORDS * _WORD_BYTES
_MAX_IN_FLIGHT = _NUM_WORDS // 4  # Each range takes three words.
_MAX_STACK_BYTES = 1 << 16

# Indices of the words. Native code relies on the order of the three from _WAITING_TICKS on.
_PROGRESS_TICKS = 0
_PHASE = 1
_WAITING_TICKS = 2
_FIRST_AWAITED = 3
_NUM_AWAITED = 4
_NUM_IN_FLIGHT_WORDS = 5
_IN_FLIGHT = 6
_DROPPED_LINES = _NUM_WORDS - 2
_DROPPED_INCIDENTS = _NUM_WORDS - 1


class Phase(IntEnum):
    """What a process is doing. Failure reports and incident files show the name in lower case."""

    STARTING = 0
    LOADING = 1
    WARMING_UP = 2
    WAITING = 3
    SCHEDULING = 4
    PREFILL = 5
    DECODE = 6
    SERVING = 7

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


class Heartbeat:
    """Shared memory in which a process shows its progress, and the supervisor watches for hangs."""

    def __init__(self, fd: int | None = None) -> None:
        """Map the heartbeat file `fd`, or create a new one."""
        if fd is None:
            fd = system.create_anonymous_file("stoker-heartbeat")
            os.ftruncate(fd, _ARRAY_BYTES)
            os.lseek(fd, 0, os.SEEK_END)  # Where faulthandler will write.
        self.fd = fd
        self._memory = mmap.mmap(fd, _ARRAY_BYTES)
        self._words = memoryview(self._memory).cast("q")

    # For the process itself.

    @property
    def progress_address(self) -> int:
        """The progress counter's address. Kernels tick it, so that a long step is not a hang."""
        return system.address_of(self._memory)

    @property
    def waiting_address(self) -> int:
        """The address of the words that `tick_waiting` and `waiting_for` set, for native code."""
        return self.progress_address + _WORD_BYTES * _WAITING_TICKS

    def enable_stack_dumps(self) -> None:
        """Dump this process's stack into the file on a crash, and on STACK_SIGNAL."""
        faulthandler.enable(self.fd)
        faulthandler.register(STACK_SIGNAL, self.fd)

    def tick(self) -> None:
        """Show that the process has made progress."""
        self._words[_PROGRESS_TICKS] += 1

    def tick_waiting(self) -> None:
        """Show that the process is alive but waiting for other ranks, which is not progress."""
        self._words[_WAITING_TICKS] += 1

    @contextmanager
    def keep_alive(self, seconds: float) -> Iterator[None]:
        """Tick from a thread for up to `seconds`, during a long library call such as a compile."""
        deadline = time.monotonic() + seconds
        done = threading.Event()

        def tick_until_done() -> None:
            while not done.wait(IDLE_TICK_SECONDS / 2) and time.monotonic() < deadline:
                self.tick()

        thread = threading.Thread(target=tick_until_done, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    @contextmanager
    def waiting_for(self, ranks: range) -> Iterator[None]:
        """Record that the process waits for `ranks`, so that a hang is blamed on one of them."""
        self._words[_FIRST_AWAITED] = ranks.start
        self._words[_NUM_AWAITED] = len(ranks)
        try:
            yield
        finally:
            self._words[_NUM_AWAITED] = 0

    @contextmanager
    def suspend_in_flight(self) -> Iterator[None]:
        """Hide the ranges in flight during unrelated work, so that no request is blamed for it."""
        num_words = self._words[_NUM_IN_FLIGHT_WORDS]
        self._words[_NUM_IN_FLIGHT_WORDS] = 0
        yield
        self._words[_NUM_IN_FLIGHT_WORDS] = num_words

    def set_phase(self, phase: Phase, in_flight: Sequence[tuple[int, int, int]] = ()) -> None:
        """Record the phase and each (request id, start, stop) being computed, and tick."""
        words = array("q", [word for each in in_flight[:_MAX_IN_FLIGHT] for word in each])
        self._words[_NUM_IN_FLIGHT_WORDS] = 0  # A death half-way must not mix two steps.
        self._words[_IN_FLIGHT : _IN_FLIGHT + len(words)] = words
        self._words[_NUM_IN_FLIGHT_WORDS] = len(words)
        self._words[_PHASE] = phase
        self.tick()

    @property
    def dropped_counts(self) -> tuple[int, int]:
        """How many log lines and incident files the supervisor has dropped."""
        return self._words[_DROPPED_LINES], self._words[_DROPPED_INCIDENTS]

    # For the supervisor.

    def report_dropped(self, log_lines: int, incident_files: int) -> None:
        self._words[_DROPPED_LINES] = log_lines
        self._words[_DROPPED_INCIDENTS] = incident_files

    @property
    def progress_ticks(self) -> int:
        return self._words[_PROGRESS_TICKS]

    @property
    def phase(self) -> Phase:
        return Phase(self._words[_PHASE])

    @property
    def state(self) -> HeartbeatState:
        progress, phase, waiting, first, num_awaited = self._words[:_NUM_IN_FLIGHT_WORDS].tolist()
        return HeartbeatState(progress, phase, waiting, (first, first + num_awaited))

    @property
    def in_flight(self) -> list[InFlightRange]:
        words = self._words[_IN_FLIGHT : _IN_FLIGHT + self._words[_NUM_IN_FLIGHT_WORDS]].tolist()
        return [InFlightRange(*words[index : index + 3]) for index in range(0, len(words), 3)]

    @property
    def stack(self) -> str:
        """The stack that the process has dumped, or "" if it has dumped none."""
        return os.pread(self.fd, _MAX_STACK_BYTES, _ARRAY_BYTES).decode(errors="replace")

    def close(self) -> None:
        self._words.release()
        self._memory.close()
        os.close(self.fd)
