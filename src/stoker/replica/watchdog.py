"""Noticing a sequence that makes no progress although nothing keeps it waiting.

The supervisor sees only that the worker steps, so such a sequence would hold its slot for ever.
"""

import time
from collections.abc import Iterable
from typing import NamedTuple

from stoker.scheduler.sequence import Sequence

# It must stand still for this long and for this many steps, so that slow steps alone end nothing.
STALL_SECONDS = 5
STALL_STEPS = 32
CHECK_SECONDS = 1


class _Mark(NamedTuple):
    progress: tuple[int, int]  # Tokens computed, and tokens known.
    since: float
    step: int


class Watchdog:
    def __init__(self) -> None:
        self._marks: dict[Sequence, _Mark] = {}
        self._steps = 0
        self._checked = 0.0

    def reset(self, sequences: Iterable[Sequence]) -> None:
        """These have a reason to wait: their turn in a step, the vision encoder or a mask."""
        for sequence in sequences:
            self._marks.pop(sequence, None)

    def stalled(self, due: Iterable[Sequence]) -> list[Sequence]:
        """Call it once a step, with the sequences that should be advancing."""
        self._steps += 1
        now = time.monotonic()
        if now - self._checked < CHECK_SECONDS:
            return []
        earlier, self._marks, self._checked = self._marks, {}, now
        for sequence in due:
            progress = sequence.computed, len(sequence.tokens)
            mark = earlier.get(sequence)
            if mark is None or mark.progress != progress:
                mark = _Mark(progress, now, self._steps)
            self._marks[sequence] = mark
        return [
            sequence
            for sequence, mark in self._marks.items()
            if now - mark.since >= STALL_SECONDS
            and self._steps - mark.step >= STALL_STEPS
            and not sequence.flying
        ]
