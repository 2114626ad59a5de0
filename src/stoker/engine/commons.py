"""Memory that all fronts share, and that outlives each of them.

There is no lock, since a front may die or freeze holding it. Each writes to parts of its own.
"""

import mmap
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO

from stoker import system

_REPORT_BYTES = 4 << 20
_VERDICT_BYTES = 256 << 10
_PREFIX_WORDS = 1 << 19

_LENGTH = struct.Struct("q")
_TAIL, _NEWEST, _HEAD = range(3)
_LOG_WORDS = 3
_SEAT_WORDS = 16  # Whole cache lines.


class Log:
    """One writer's records, of which the oldest make room. A position is never used twice."""

    def __init__(self, file: BinaryIO, origin: int, size: int, marks: memoryview) -> None:
        self._file, self._origin, self._marks, self.size = file, origin, marks, size

    @property
    def oldest(self) -> int:
        return self._marks[_TAIL]

    @property
    def newest(self) -> bytes | None:
        return self.read(self._marks[_NEWEST]) if self._marks[_HEAD] else None

    def append(self, record: bytes) -> None:
        """One that is larger than the whole log is not kept."""
        marks, data = self._marks, _LENGTH.pack(len(record)) + record
        if len(data) <= self.size:
            head = marks[_HEAD]
            while head + len(data) - marks[_TAIL] > self.size:
                marks[_TAIL] += _LENGTH.size + self._length(marks[_TAIL])
            self._write(head, data)
            marks[_HEAD] = head + len(data)
            marks[_NEWEST] = head

    def since(self, position: int) -> Iterator[tuple[int, int]]:
        """Where each later record begins and ends."""
        while (position := max(position, self.oldest)) < self._marks[_HEAD]:
            end = position + _LENGTH.size + self._length(position)
            if position >= self.oldest:  # Or it was overwritten as we read.
                yield position, end
                position = end

    def read(self, position: int) -> bytes | None:
        length = self._length(position)
        if position < self.oldest:
            return None
        record = self._read(position + _LENGTH.size, length)
        return record if position >= self.oldest else None

    def _length(self, position: int) -> int:
        return int(_LENGTH.unpack(self._read(position, _LENGTH.size))[0])

    def _read(self, position: int, count: int) -> bytes:
        at = position % self.size
        first = os.pread(self._file.fileno(), min(count, self.size - at), self._origin + at)
        return first + os.pread(self._file.fileno(), count - len(first), self._origin)

    def _write(self, position: int, data: bytes) -> None:
        at, view = position % self.size, memoryview(data)
        os.pwrite(self._file.fileno(), view[: self.size - at], self._origin + at)
        os.pwrite(self._file.fileno(), view[self.size - at :], self._origin)


class Commons:
    """Lists are by seat. Only pages that are written take memory."""

    def __init__(self, descriptor: int | None = None, seat: int = 0, seats: int = 1) -> None:
        if descriptor is None:
            descriptor = system.anonymous_file("stoker-commons")
        file = os.fdopen(descriptor, "r+b", buffering=0)
        self.seat, self.seats = seat, seats
        sizes = (_REPORT_BYTES, _VERDICT_BYTES)
        origin = 8 * (_PREFIX_WORDS + seats * _SEAT_WORDS)
        self._file, self._end = file, origin + seats * sum(sizes)
        self._grow(self._end)
        words = memoryview(mmap.mmap(descriptor, origin)).cast("q")
        self.prefixes, words = words[:_PREFIX_WORDS], words[_PREFIX_WORDS:]
        self.reports: list[Log] = []
        self.verdicts: list[Log] = []
        self._queues: list[memoryview] = []
        for number in range(seats):
            own = words[number * _SEAT_WORDS :]
            for logs, size in zip((self.reports, self.verdicts), sizes, strict=True):
                logs.append(Log(file, origin, size, own[:_LOG_WORDS]))
                origin, own = origin + size, own[_LOG_WORDS:]
            self._queues.append(own[:4])
        self.hold(0, 0)  # A predecessor's requests died with it.

    def map_responses(self, size: int) -> mmap.mmap:
        """Memory for the stored responses, after all the rest. Every front asks for one size."""
        start = (self._end // mmap.ALLOCATIONGRANULARITY + 1) * mmap.ALLOCATIONGRANULARITY
        self._grow(start + size)
        return mmap.mmap(self._file.fileno(), size, offset=start)

    def _grow(self, size: int) -> None:
        """Writes a spare byte: ftruncate would cut off what another front has added."""
        os.pwrite(self._file.fileno(), b"\0", size)

    def hold(
        self, requests: int, tokens: int, extra_choices: int = 0, extra_tokens: int = 0
    ) -> None:
        queue = self._queues[self.seat]
        queue[0], queue[1], queue[2], queue[3] = requests, tokens, extra_choices, extra_tokens

    @property
    def held(self) -> tuple[int, int]:
        """Live requests, and the prompt tokens of their first choices that wait, at all fronts."""
        return sum(queue[0] for queue in self._queues), sum(queue[1] for queue in self._queues)

    @property
    def held_extra(self) -> tuple[int, int]:
        """The same of the choices after each request's first."""
        return sum(queue[2] for queue in self._queues), sum(queue[3] for queue in self._queues)
