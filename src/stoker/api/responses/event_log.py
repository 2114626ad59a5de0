"""The event logs of running background responses, in memory that all API servers map.

A log has a slot, which says whose it is and how long, and a chain of blocks. They hold the
response's input items, its first response object, and then its events, which only grow.

As in `partition.py`, there is no lock. The owner alone writes blocks, and publishes a length after
the bytes that it covers. It withdraws a log's key before it reuses anything, so a reader that still
finds the key after copying has copied the log intact.
"""

import mmap
import os
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

import psutil

from stoker.api.responses.partition import BLOCK_BYTES, KEY_BYTES, clear_blocks, key_range
from stoker.engine.shared_state import SharedState
from stoker.intmath import ceil_div

NUM_SLOTS = 1024
NUM_BLOCKS = (128 << 20) // BLOCK_BYTES

# What any API server can ask of a log's owner.
Mark = Literal["cancel", "delete"]

_NO_KEY = bytes(KEY_BYTES)
_HEADER = struct.Struct("64p128pqqqq")
_HEADER_ROW_BYTES = 256


class LogHeader(NamedTuple):
    """What does not change while a log grows."""

    response_id: bytes
    tenant: bytes
    owner_pid: int
    first_block: int
    inputs_end: int
    response_end: int


class LogTable:
    """The slots and blocks of one API server."""

    SIZE_BYTES = NUM_BLOCKS * (BLOCK_BYTES + 8) + NUM_SLOTS * 512

    def __init__(self, memory: mmap.mmap, offset: int) -> None:
        self.memory = memory
        self.offset = offset
        self._keys_offset = offset + NUM_BLOCKS * BLOCK_BYTES
        rest = memoryview(memory)[self._keys_offset :]
        tables = []
        for width in (KEY_BYTES, KEY_BYTES, KEY_BYTES, _HEADER_ROW_BYTES, 8):
            tables.append(rest[: NUM_SLOTS * width])
            rest = rest[NUM_SLOTS * width :]
        self.keys = tables[0]
        self.marks: dict[Mark, memoryview] = {"cancel": tables[1], "delete": tables[2]}
        self.headers = tables[3]
        # A log's number of events and length share a word, so that they change together.
        self.sizes = tables[4].cast("q")
        self.next_blocks = rest[: NUM_BLOCKS * 8].cast("q")
        self.high_water = rest[NUM_BLOCKS * 8 :][:8].cast("q")  # Later blocks were never written.

    def find(self, key: bytes) -> "EventLog | None":
        position = self.memory.find(key, self._keys_offset, self._keys_offset + len(self.keys))
        if position < 0:
            return None
        log = EventLog(self, (position - self._keys_offset) // KEY_BYTES, key)
        return log if log.is_open else None

    def open_logs(self) -> Iterator["EventLog"]:
        for slot in range(NUM_SLOTS):
            if (key := bytes(self.keys[key_range(slot)])) != _NO_KEY:
                yield EventLog(self, slot, key)

    def block(self, block: int) -> memoryview:
        start = self.offset + block * BLOCK_BYTES
        return memoryview(self.memory)[start : start + BLOCK_BYTES]


def map_log_tables(shared_state: SharedState) -> list[LogTable]:
    """Map the table of each API server."""
    count = shared_state.api_server_count
    memory = shared_state.map_region(count * LogTable.SIZE_BYTES)
    return [LogTable(memory, index * LogTable.SIZE_BYTES) for index in range(count)]


class EventLog:
    """The view that every API server has of a log: it can read and mark it."""

    def __init__(self, table: LogTable, slot: int, key: bytes) -> None:
        self.slot = slot
        self.header = LogHeader(*_HEADER.unpack_from(table.headers, slot * _HEADER_ROW_BYTES))
        self.blocks = [self.header.first_block]  # As far as the chain has been followed.
        self._table = table
        self._key = key

    @property
    def response_id(self) -> str:
        return self.header.response_id.decode()

    @property
    def tenant(self) -> str:
        return self.header.tenant.decode()

    @property
    def is_open(self) -> bool:
        return self._table.keys[key_range(self.slot)] == self._key

    @property
    def is_orphaned(self) -> bool:
        """Whether its owner has died, so that it will grow no more."""
        return not psutil.pid_exists(self.header.owner_pid)

    @property
    def num_events(self) -> int:
        return self._table.sizes[self.slot] >> 32

    @property
    def length(self) -> int:
        return self._table.sizes[self.slot] & 0xFFFF_FFFF

    def mark(self, mark: Mark) -> None:
        """Leave a mark. It repeats the key, so a late one cannot affect the slot's next log."""
        if self.is_open:
            self._table.marks[mark][key_range(self.slot)] = self._key

    def has_mark(self, mark: Mark) -> bool:
        return self._table.marks[mark][key_range(self.slot)] == self._key

    def read(self, start: int, stop: int) -> bytes | None:
        """Copy as much of a range as is written. Return None if the log was closed meanwhile."""
        stop = min(stop, self.length)
        while len(self.blocks) * BLOCK_BYTES < stop:
            self.blocks.append(self._table.next_blocks[self.blocks[-1]])
        pieces = []
        for index in range(start // BLOCK_BYTES, ceil_div(stop, BLOCK_BYTES)):
            offset = index * BLOCK_BYTES
            block = self._table.block(self.blocks[index])
            pieces.append(block[max(start - offset, 0) : stop - offset])
        data = b"".join(pieces)
        return data if self.is_open else None

    def read_response(self) -> bytes | None:
        return self.read(self.header.inputs_end, self.header.response_end)


class LogWriter:
    """Opens, extends and closes the logs of this API server's table. It is not thread-safe."""

    def __init__(self, table: LogTable) -> None:
        """Empty the table of whatever a previous owner left."""
        self._table = table
        for log in table.open_logs():
            table.keys[key_range(log.slot)] = _NO_KEY
        clear_blocks(table.memory, table.offset, list(range(table.high_water[0])))
        table.high_water[0] = 0
        self._free_slots = list(reversed(range(NUM_SLOTS)))
        self._free_blocks: list[int] = []  # Of those below the high-water mark.

    @property
    def num_free_slots(self) -> int:
        return len(self._free_slots)

    @property
    def free_bytes(self) -> int:
        return (len(self._free_blocks) + NUM_BLOCKS - self._table.high_water[0]) * BLOCK_BYTES

    def open(
        self, key: bytes, response_id: str, tenant: str, inputs: bytes, response: bytes
    ) -> EventLog:
        """Start a log with no events. There must be a free slot, and room for it."""
        table = self._table
        slot = self._free_slots.pop()
        header = LogHeader(
            response_id.encode(),
            tenant.encode(),
            os.getpid(),
            self._take_block(),
            len(inputs),
            len(inputs) + len(response),
        )
        _HEADER.pack_into(table.headers, slot * _HEADER_ROW_BYTES, *header)
        table.sizes[slot] = 0
        log = EventLog(table, slot, key)
        self.append(log, inputs + response, 0)
        table.keys[key_range(slot)] = key
        return log

    def append(self, log: EventLog, data: bytes, num_events: int) -> None:
        """Add the bytes of some whole events to a log from `open`. There must be room for them."""
        length = log.length
        rest = memoryview(data)
        while rest:
            index, offset = divmod(length, BLOCK_BYTES)
            if index == len(log.blocks):
                log.blocks.append(self._take_block())
                self._table.next_blocks[log.blocks[-2]] = log.blocks[-1]
            piece, rest = rest[: BLOCK_BYTES - offset], rest[BLOCK_BYTES - offset :]
            self._table.block(log.blocks[index])[offset : offset + len(piece)] = piece
            length += len(piece)
        self._table.sizes[log.slot] = (log.num_events + num_events) << 32 | length

    def close(self, log: EventLog) -> None:
        """Withdraw a log from `open`, and clear its memory."""
        self._table.keys[key_range(log.slot)] = _NO_KEY
        clear_blocks(self._table.memory, self._table.offset, log.blocks)
        self._free_blocks += log.blocks
        self._free_slots.append(log.slot)

    def _take_block(self) -> int:
        if self._free_blocks:
            return self._free_blocks.pop()
        self._table.high_water[0] += 1
        return self._table.high_water[0] - 1
