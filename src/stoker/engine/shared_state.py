"""Memory that all API servers share, and that outlives each of them.

There is no lock, because an API server could die or freeze while holding it. Each writes to
regions of its own.
"""

import mmap
import os
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from stoker import system

_METRICS_BUFFER_BYTES = 4 << 20
_POISON_BUFFER_BYTES = 256 << 10
_PREFIX_TABLE_WORDS = 1 << 19
_WORD_BYTES = 8
_HEADER_WORDS = (
    16  # For each API server: its buffers' cursors and queue size, in whole cache lines.
)

_LENGTH = struct.Struct("q")
# A ring buffer's cursors: where its oldest and newest records begin, and where the next will.
_OLDEST, _NEWEST, _HEAD = range(3)
_CURSOR_WORDS = 3


class QueueSize(NamedTuple):
    """What counts towards the queue limits. An extra choice is any after a request's first."""

    num_requests: int = 0
    num_tokens: int = 0  # In the prompts of first choices that have no output yet.
    num_extra_choices: int = 0
    num_extra_tokens: int = 0  # The same for extra choices.


class RingBuffer:
    """Records in a region of a file, with one writer and any number of readers.

    New records overwrite the oldest. Positions only grow, so a reader can tell that a record was
    overwritten by comparing its position with the oldest.
    """

    def __init__(self, file: BinaryIO, offset: int, size: int, cursors: memoryview) -> None:
        self.size = size
        self._file = file
        self._offset = offset
        self._cursors = cursors

    @property
    def newest(self) -> bytes | None:
        """The newest record, or None if there is none or it was overwritten during the read."""
        return self.read(self._cursors[_NEWEST]) if self._cursors[_HEAD] else None

    def append(self, record: bytes) -> None:
        """Add a record. One that is larger than the whole buffer is dropped."""
        cursors = self._cursors
        data = _LENGTH.pack(len(record)) + record
        if len(data) <= self.size:
            head = cursors[_HEAD]
            while head + len(data) - cursors[_OLDEST] > self.size:
                cursors[_OLDEST] += _LENGTH.size + self._read_length(cursors[_OLDEST])
            self._write(head, data)
            cursors[_HEAD] = head + len(data)
            cursors[_NEWEST] = head

    def records_since(self, position: int) -> Iterator[tuple[int, int]]:
        """The start and end positions of each record from `position` on."""
        while (position := max(position, self._cursors[_OLDEST])) < self._cursors[_HEAD]:
            end = position + _LENGTH.size + self._read_length(position)
            if not self._is_overwritten(position):  # The writer may have passed it meanwhile.
                yield position, end
                position = end

    def read(self, position: int) -> bytes | None:
        """The record at `position`, or None if it has been overwritten."""
        length = self._read_length(position)
        if self._is_overwritten(position):
            return None
        record = self._read(position + _LENGTH.size, length)
        return None if self._is_overwritten(position) else record

    def _is_overwritten(self, position: int) -> bool:
        return position < self._cursors[_OLDEST]

    def _read_length(self, position: int) -> int:
        return int(_LENGTH.unpack(self._read(position, _LENGTH.size))[0])

    def _read(self, position: int, count: int) -> bytes:
        start = position % self.size
        first = os.pread(self._file.fileno(), min(count, self.size - start), self._offset + start)
        return first + os.pread(self._file.fileno(), count - len(first), self._offset)

    def _write(self, position: int, data: bytes) -> None:
        start = position % self.size
        view = memoryview(data)
        os.pwrite(self._file.fileno(), view[: self.size - start], self._offset + start)
        os.pwrite(self._file.fileno(), view[self.size - start :], self._offset)


class SharedState:
    """One API server's view of the shared file. Only pages that are written take memory.

    In order, the file holds the router's prefix table, a header for each API server, each API
    server's ring buffers of metrics and poison requests, the event logs of background responses,
    and the stored responses.
    """

    def __init__(
        self, fd: int | None = None, api_server_index: int = 0, api_server_count: int = 1
    ) -> None:
        """Takes ownership of `fd`. With None, it makes a file that nobody else shares."""
        if fd is None:
            fd = system.create_anonymous_file("stoker-shared-state")
        self.api_server_index = api_server_index
        self.api_server_count = api_server_count
        self._file = os.fdopen(fd, "r+b", buffering=0)
        offset = _WORD_BYTES * (_PREFIX_TABLE_WORDS + api_server_count * _HEADER_WORDS)
        self._end = offset + api_server_count * (_METRICS_BUFFER_BYTES + _POISON_BUFFER_BYTES)
        self._grow(self._end)

        words = memoryview(mmap.mmap(fd, offset)).cast("q")
        self.prefix_table = words[:_PREFIX_TABLE_WORDS]
        # These lists have one item for each API server.
        self.metrics_buffers: list[RingBuffer] = []
        self.poison_buffers: list[RingBuffer] = []
        self._queue_sizes: list[memoryview] = []
        for index in range(api_server_count):
            header = words[_PREFIX_TABLE_WORDS + index * _HEADER_WORDS :]
            for buffers, size in (
                (self.metrics_buffers, _METRICS_BUFFER_BYTES),
                (self.poison_buffers, _POISON_BUFFER_BYTES),
            ):
                buffers.append(RingBuffer(self._file, offset, size, header[:_CURSOR_WORDS]))
                offset += size
                header = header[_CURSOR_WORDS:]
            self._queue_sizes.append(header[: len(QueueSize._fields)])
        self.publish_queue_size(QueueSize())  # A predecessor's requests died with it.

    @property
    def total_queue_size(self) -> QueueSize:
        """The sum over all API servers."""
        return QueueSize(*map(sum, zip(*self._queue_sizes, strict=True)))

    def publish_queue_size(self, size: QueueSize) -> None:
        words = self._queue_sizes[self.api_server_index]
        words[0], words[1], words[2], words[3] = size

    def map_region(self, size: int) -> mmap.mmap:
        """Map the next region. Every API server must ask for the same sizes, in the same order."""
        start = (self._end // mmap.ALLOCATIONGRANULARITY + 1) * mmap.ALLOCATIONGRANULARITY
        self._end = start + size
        self._grow(self._end)
        return mmap.mmap(self._file.fileno(), size, offset=start)

    def _grow(self, size: int) -> None:
        """Extend the file by writing a byte past `size`.

        ftruncate would cut off what another API server has added.
        """
        os.pwrite(self._file.fileno(), b"\0", size)
