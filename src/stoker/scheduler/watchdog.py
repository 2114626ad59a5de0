"""Detects a sequence that makes no progress although nothing keeps it waiting.

The supervisor sees only that the worker steps, so such a sequence would keep its slot for ever.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from stoker.scheduler.sequence import Sequence

# A stall must last both this long and this many steps, so that slow steps alone end nothing.
STALL_SECONDS = 5
STALL_STEPS = 32
CHECK_INTERVAL_SECONDS = 1


class _LastProgress(NamedTuple):
    """How far a sequence had come, and when that was first seen."""

    lengths: tuple[int, int]  # Tokens computed, and tokens known.
    time: float
    step: int


class StallWatchdog:
    """Compares each sequence's progress with what it was at earlier checks."""

    def __init__(self) -> None:
        self._progress: dict[Sequence, _LastProgress] = {}
        self._num_steps = 0
        self._last_check = 0.0

    def reset(self, sequences: Iterable[Sequence]) -> None:
        """Excuse sequences that have a reason to wait: the token budget, the encoder or a mask."""
        for sequence in sequences:
            self._progress.pop(sequence, None)

    def find_stalled(self, due: Iterable[Sequence]) -> list[Sequence]:
        """Return those of the sequences that should be advancing and are not. Call once a step."""
        self._num_steps += 1
        now = time.monotonic()
        if now - self._last_check < CHECK_INTERVAL_SECONDS:
            return []
        self._last_check = now
        earlier = self._progress
        self._progress = {}
        for sequence in due:
            lengths = sequence.num_computed_tokens, len(sequence.token_ids)
            last = earlier.get(sequence)
            if last is None or last.lengths != lengths:
                last = _LastProgress(lengths, now, self._num_steps)
            self._progress[sequence] = last
        return [
            sequence
            for sequence, last in self._progress.items()
            if now - last.time >= STALL_SECONDS
            and self._num_steps - last.step >= STALL_STEPS
            and not sequence.in_flight
        ]
