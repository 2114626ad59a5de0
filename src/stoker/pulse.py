"""A process's signs of life, in an anonymous file that the supervisor can read after its death.

The file holds a counter that moves with every small piece of work, the phase, the ranks that it
waits for, the spans of the steps in flight, and then whatever stack the process has dumped. Two
words go the other way, and tell a front what the supervisor has dropped, for its metrics.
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
from stoker.control import InFlight, Vitals

# Bounds the wait of a process with nothing to do, so that it still shows that it is alive.
IDLE_TICK_SECONDS = 0.4
# Asks a process for its stack. Operators' tools do not send it, and by default it does nothing.
STACK_SIGNAL = signal.SIGURG

_COUNT, _PHASE, _PATIENCE, _FIRST_AWAITED, _AWAITED, _SPAN_WORDS, _SPANS = range(7)
_WORDS = 1 << 16
_DROPPED_LINES, _DROPPED_INCIDENTS = _WORDS - 2, _WORDS - 1
_MAX_STACK_BYTES = 1 << 16


class Phase(IntEnum):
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


class Pulse:
    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = system.anonymous_file("stoker-pulse")
            os.ftruncate(descriptor, 8 * _WORDS)
            os.lseek(descriptor, 0, os.SEEK_END)
        self.descriptor = descriptor
        self._memory = mmap.mmap(descriptor, 8 * _WORDS)
        self._words = memoryview(self._memory).cast("q")

    # For the process itself.

    @property
    def counter_address(self) -> int:
        """Where native code may count too, so that a long step is not taken for a hang."""
        return system.address_of(self._memory)

    @property
    def waiting_address(self) -> int:
        """Where native code says the same as `awaiting` and `be_patient`."""
        return self.counter_address + 8 * _PATIENCE

    def record_stacks(self) -> None:
        faulthandler.enable(self.descriptor)
        faulthandler.register(STACK_SIGNAL, self.descriptor)

    def tick(self) -> None:
        self._words[_COUNT] += 1

    def be_patient(self) -> None:
        """A sign of life that is not progress."""
        self._words[_PATIENCE] += 1

    @contextmanager
    def vouching(self, seconds: float) -> Iterator[None]:
        """For a library's long call that cannot count, such as a compiler's. It has this long."""
        deadline, done = time.monotonic() + seconds, threading.Event()

        def count() -> None:
            while not done.wait(IDLE_TICK_SECONDS / 2) and time.monotonic() < deadline:
                self.tick()

        (thread := threading.Thread(target=count, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    @contextmanager
    def awaiting(self, ranks: range) -> Iterator[None]:
        self._words[_FIRST_AWAITED], self._words[_AWAITED] = ranks.start, len(ranks)
        try:
            yield
        finally:
            self._words[_AWAITED] = 0

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For work that is no part of the spans in flight."""
        words, self._words[_SPAN_WORDS] = self._words[_SPAN_WORDS], 0
        yield
        self._words[_SPAN_WORDS] = words

    def enter(self, phase: Phase, spans: Sequence[tuple[int, int, int]] = ()) -> None:
        words = array("q", [word for span in spans[: _WORDS // 4] for word in span])
        self._words[_SPAN_WORDS] = 0  # A death half-way must not mix two steps.
        self._words[_SPANS : _SPANS + len(words)] = words
        self._words[_SPAN_WORDS], self._words[_PHASE] = len(words), phase
        self.tick()

    @property
    def dropped(self) -> tuple[int, int]:
        """Log lines and incident files."""
        return self._words[_DROPPED_LINES], self._words[_DROPPED_INCIDENTS]

    # For the supervisor.

    def report_dropped(self, log_lines: int, incident_files: int) -> None:
        self._words[_DROPPED_LINES], self._words[_DROPPED_INCIDENTS] = log_lines, incident_files

    @property
    def count(self) -> int:
        return self._words[_COUNT]

    @property
    def phase(self) -> Phase:
        return Phase(self._words[_PHASE])

    @property
    def vitals(self) -> Vitals:
        count, phase, patience, first, awaited = self._words[:_SPAN_WORDS].tolist()
        return Vitals(count, phase, patience, (first, first + awaited))

    @property
    def in_flight(self) -> list[InFlight]:
        words = self._words[_SPANS : _SPANS + self._words[_SPAN_WORDS]].tolist()
        return [InFlight(*words[at : at + 3]) for at in range(0, len(words), 3)]

    @property
    def stack(self) -> str:
        return os.pread(self.descriptor, _MAX_STACK_BYTES, 8 * _WORDS).decode(errors="replace")

    def close(self) -> None:
        self._words.release()
        self._memory.close()
        os.close(self.descriptor)
