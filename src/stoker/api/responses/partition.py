"""The stored responses of one API server, in memory that all API servers map.

A record is a string of bytes, kept as a chain of blocks in which each names the one before it.
Records that begin alike share those blocks, as prompts do in the prefix cache. So each turn of a
conversation is a whole record that needs no other, and costs only what it adds. Tenants share
no block, and room is made at the cost of the tenant that holds the most.

There is no lock between processes, since an API server may die or freeze holding it. The owner
alone writes blocks. It publishes a record's key last and withdraws it first, so a reader that still
finds the key after copying has copied the record intact.
"""

import hashlib
import mmap
import struct
from collections import Counter, OrderedDict, defaultdict
from itertools import groupby
from typing import NamedTuple

from stoker.intmath import ceil_div

BLOCK_BYTES = 4096
KEY_BYTES = 16

_NO_KEY = bytes(KEY_BYTES)
_NO_BLOCK = -1
_HEADER = struct.Struct("dqqqqq")
# Tables with a row for each block: keys, tombstones, headers, parents, and whether it is dirty.
_TABLE_WIDTHS = (KEY_BYTES, KEY_BYTES, _HEADER.size, 8, 1)
_CAN_RELEASE_PAGES = hasattr(mmap, "MADV_REMOVE") and mmap.PAGESIZE == BLOCK_BYTES


class Header(NamedTuple):
    """A record's expiry, the offsets at which its four parts end, and its tenant's id."""

    expires: float
    inputs_end: int
    outputs_end: int
    response_end: int
    length: int
    tenant_id: int


class Entry(NamedTuple):
    """A record that was found: its key, where it ends, and its header."""

    key: bytes
    slot: int  # Its last block, which is never shared, and its row in the tables.
    header: Header


class Partition:
    """The view that every API server has of a partition: it can find, read and mark as deleted."""

    def __init__(self, memory: mmap.mmap, offset: int, blocks: int) -> None:
        self.blocks = blocks
        self._memory = memory
        self._offset = offset
        self._keys_offset = offset + blocks * BLOCK_BYTES
        self._view = memoryview(memory)
        rest = self._view[self._keys_offset :]
        tables = []
        for width in _TABLE_WIDTHS:
            tables.append(rest[: blocks * width])
            rest = rest[blocks * width :]
        self._keys, self._tombstones, self._headers = tables[:3]
        self._parents = tables[3].cast("q")
        self._dirty = tables[4]
        self._has_tombstones = rest[:1]

    @staticmethod
    def size_bytes(blocks: int) -> int:
        """Return the memory that a partition of this many blocks takes, with its tables."""
        tables = blocks * sum(_TABLE_WIDTHS) + 1
        return (blocks + _num_blocks(tables)) * BLOCK_BYTES

    def find(self, key: bytes) -> Entry | None:
        position = self._memory.find(key, self._keys_offset, self._keys_offset + len(self._keys))
        if position < 0:
            return None
        entry = self._entry(key, (position - self._keys_offset) // KEY_BYTES)
        return entry if self._is_live(entry) else None

    def read(self, entry: Entry, start: int, stop: int) -> bytes | None:
        """Copy a range of a record. Return None if the record was removed meanwhile."""
        first = start // BLOCK_BYTES
        pieces = [
            self._block(block)[max(start - offset, 0) : stop - offset]
            for offset, block in zip(
                range(first * BLOCK_BYTES, stop, BLOCK_BYTES),
                self._chain(entry, first),
                strict=False,
            )
        ]
        data = b"".join(pieces)
        return data if self._is_live(entry) else None

    def mark_deleted(self, entry: Entry) -> None:
        """Leave a tombstone, which the owner acts on.

        It repeats the key, so one that is written late cannot delete the slot's next record.
        """
        self._tombstones[key_range(entry.slot)] = entry.key
        self._has_tombstones[0] = 1

    def _entry(self, key: bytes, slot: int) -> Entry:
        return Entry(key, slot, Header(*_HEADER.unpack_from(self._headers, slot * _HEADER.size)))

    def _is_live(self, entry: Entry) -> bool:
        row = key_range(entry.slot)
        return self._keys[row] == entry.key and self._tombstones[row] != entry.key

    def _chain(self, entry: Entry, first: int = 0) -> list[int]:
        """List a record's blocks in order, from the one at index `first`."""
        chain = [entry.slot]
        for _ in range(first + 1, _num_blocks(entry.header.length)):
            chain.append(self._parents[chain[-1]])
        return chain[::-1]

    def _block(self, block: int) -> memoryview:
        start = self._offset + block * BLOCK_BYTES
        return self._view[start : start + BLOCK_BYTES]


class OwnedPartition(Partition):
    """The owner's view, which also adds and removes records. It is not thread-safe.

    It takes over the records that a previous owner left in the memory.
    """

    def __init__(self, memory: mmap.mmap, offset: int, blocks: int) -> None:
        super().__init__(memory, offset, blocks)
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()  # The oldest first.
        self._entries_by_tenant = defaultdict[int, OrderedDict[bytes, Entry]](OrderedDict)
        self._num_held = Counter[int]()  # Blocks, by tenant.
        # The reference count of each block: its children, and the record that ends in it.
        self._ref_counts = [0] * blocks
        self._shared: dict[bytes, int] = {}  # By digest.
        self._digests: dict[int, bytes] = {}
        self._recover()
        self._free = [block for block in reversed(range(blocks)) if not self._ref_counts[block]]
        # The previous owner may have died while it wrote or cleared these.
        self._clear([block for block in self._free if self._dirty[block]])
        self._has_tombstones[0] = 1

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, key: bytes, header: Header, data: bytes) -> None:
        """Add a record, evicting others to make room. `data` must fit the empty partition."""
        view = memoryview(data)
        chunks = [view[at : at + BLOCK_BYTES] for at in range(0, len(data), BLOCK_BYTES)]
        block = _NO_BLOCK
        reused = 0
        for chunk in chunks[:-1]:
            if (found := self._shared.get(_digest(header.tenant_id, block, chunk))) is None:
                break
            block = found
            reused += 1
        if reused:
            self._ref_counts[block] += 1  # Before evicting, which would otherwise free the prefix.
        self._num_held[header.tenant_id] += len(chunks) - reused
        while len(self._free) < len(chunks) - reused:
            self._remove(self._choose_victim())
        for index in range(reused, len(chunks)):
            parent = block
            block = self._free.pop()
            self._dirty[block] = 1
            self._block(block)[: len(chunks[index])] = chunks[index]
            self._parents[block] = parent
            self._ref_counts[block] = 1
            if index < len(chunks) - 1:
                self._share(header.tenant_id, block)
        _HEADER.pack_into(self._headers, block * _HEADER.size, *header)
        self._keys[key_range(block)] = key
        self._index(Entry(key, block, header))

    def sweep(self, now: float) -> None:
        """Remove the records that have expired or are marked as deleted."""
        if self._has_tombstones[0]:
            self._has_tombstones[0] = 0
            for entry in [each for each in self._entries.values() if not self._is_live(each)]:
                self._remove(entry)
        while self._entries:
            oldest = next(iter(self._entries.values()))
            if oldest.header.expires > now:
                break
            self._remove(oldest)

    def remove(self, key: bytes) -> None:
        if entry := self._entries.get(key):
            self._remove(entry)

    def _choose_victim(self) -> Entry:
        """Return the oldest record of the tenant that holds the most, of those that have any."""
        tenant_id = max(self._entries_by_tenant, key=self._num_held.__getitem__)
        return next(iter(self._entries_by_tenant[tenant_id].values()))

    def _index(self, entry: Entry) -> None:
        self._entries[entry.key] = entry
        self._entries_by_tenant[entry.header.tenant_id][entry.key] = entry

    def _remove(self, entry: Entry) -> None:
        self._keys[key_range(entry.slot)] = _NO_KEY
        del self._entries[entry.key]
        tenant_entries = self._entries_by_tenant[entry.header.tenant_id]
        del tenant_entries[entry.key]
        if not tenant_entries:
            del self._entries_by_tenant[entry.header.tenant_id]
        block = entry.slot
        freed = []
        while block != _NO_BLOCK:
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                break
            if digest := self._digests.pop(block, None):
                self._shared.pop(digest, None)
            freed.append(block)
            block = self._parents[block]
        self._clear(freed)
        self._free += freed
        self._num_held -= Counter({entry.header.tenant_id: len(freed)})  # It drops a zero.

    def _share(self, tenant_id: int, block: int) -> None:
        """Index a full block by its digest, so that a later record can reuse it."""
        digest = _digest(tenant_id, self._parents[block], self._block(block))
        self._shared[digest] = block
        self._digests[block] = digest

    def _clear(self, blocks: list[int]) -> None:
        clear_blocks(self._memory, self._offset, blocks)
        for block in blocks:
            self._dirty[block] = 0

    def _recover(self) -> None:
        """Rebuild the entries, reference counts and digests from the shared memory."""
        keys = [bytes(self._keys[key_range(slot)]) for slot in range(self.blocks)]
        entries = [self._entry(key, slot) for slot, key in enumerate(keys) if key != _NO_KEY]
        for entry in sorted(entries, key=lambda each: each.header.expires):
            self._index(entry)
            block = entry.slot
            while block != _NO_BLOCK:
                self._ref_counts[block] += 1
                if self._ref_counts[block] > 1:
                    break
                self._num_held[entry.header.tenant_id] += 1
                if block != entry.slot:
                    self._share(entry.header.tenant_id, block)
                block = self._parents[block]


def clear_blocks(memory: mmap.mmap, offset: int, blocks: list[int]) -> None:
    """Zero blocks, counted from `offset`, and return their memory where that is possible."""
    # Consecutive blocks differ from their positions by the same amount.
    for _, group in groupby(enumerate(sorted(blocks)), lambda pair: pair[1] - pair[0]):
        run = [block for _, block in group]
        start, length = offset + run[0] * BLOCK_BYTES, len(run) * BLOCK_BYTES
        if _CAN_RELEASE_PAGES:
            memory.madvise(mmap.MADV_REMOVE, start, length)
        else:
            memory[start : start + length] = bytes(length)


def _num_blocks(length: int) -> int:
    return ceil_div(length, BLOCK_BYTES)


def key_range(slot: int) -> slice:
    return slice(slot * KEY_BYTES, (slot + 1) * KEY_BYTES)


def _digest(tenant_id: int, parent: int, chunk: memoryview) -> bytes:
    digest = hashlib.sha256(struct.pack("qq", tenant_id, parent))
    digest.update(chunk)
    return digest.digest()
