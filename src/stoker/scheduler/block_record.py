"""The record of committed blocks: what the KV cache holds, in memory that outlives a worker.

A worker may be killed between any two instructions, so whatever is written here becomes valid with
one last store of a word. The format never reaches a disk or another version of Stoker.
"""

import struct

import msgspec

from stoker import system
from stoker.intmath import ceil_div
from stoker.ipc.lora_messages import MAX_ADAPTER_NAME_BYTES
from stoker.ipc.model_info import MemoryPlan
from stoker.scheduler.block_pool import BlockContent

_WORD_BYTES = 8
_HASH_BYTES = 32
_NO_PARENT = bytes(_HASH_BYTES)
_ID_BYTES = 4  # Of a token or a block.
_FIELDS_BYTES = 64  # More than the numbers of a SequenceRecord, or of one of its tables, take.


class SequenceRecord(msgspec.Struct, array_like=True, gc=False):
    """Where a running sequence's KV cache lies, up to the last step that every rank completed."""

    request_id: int
    num_tokens: int
    checksum: int  # Of those tokens.
    is_long: bool
    num_cached_tokens: int
    num_external_tokens: int
    state_slot: int  # NO_SLOT if the model has no recurrent layers.
    block_tables: dict[int, tuple[int, bytes]]  # By KV cache group: `first_held`, and the ids.


class CachedBlockTable:
    """The prefix cache of one KV cache group, with an entry for each block id."""

    def __init__(self, num_blocks: int, block_size: int) -> None:
        self._entry = struct.Struct(f"{_HASH_BYTES}s{_HASH_BYTES}s{block_size * _ID_BYTES}sH")
        self._entries = system.reserve_shared_memory(num_blocks * self._entry.size)
        # An entry ends with the length of its adapter's name. Without one, this stays untouched.
        self._lora_names = system.reserve_shared_memory(num_blocks * MAX_ADAPTER_NAME_BYTES)
        # An entry is valid if its serial number, which orders the entries by age, is not zero.
        self._serials = _shared_words(num_blocks)
        self._totals = _shared_words(2)  # The last serial number, and one past the last block id.

    def add(self, block_id: int, content: BlockContent) -> None:
        block_hash, parent_hash, token_ids, lora_name = content
        name = (lora_name or "").encode()
        offset = block_id * self._entry.size
        self._serials[block_id] = 0
        self._entry.pack_into(
            self._entries, offset, block_hash, parent_hash or _NO_PARENT, token_ids, len(name)
        )
        name_offset = block_id * MAX_ADAPTER_NAME_BYTES
        self._lora_names[name_offset : name_offset + len(name)] = name
        self._totals[0] += 1
        self._totals[1] = max(self._totals[1], block_id + 1)
        self._serials[block_id] = self._totals[0]

    def remove(self, block_id: int) -> None:
        self._serials[block_id] = 0

    def read(self) -> dict[int, BlockContent]:
        """The contents by block id, the oldest first."""
        serials = self._serials[: self._totals[1]].tolist()
        block_ids = [block_id for block_id, serial in enumerate(serials) if serial]
        contents = {}
        for block_id in sorted(block_ids, key=serials.__getitem__):
            offset = block_id * self._entry.size
            block_hash, parent_hash, token_ids, name_bytes = self._entry.unpack_from(
                self._entries, offset
            )
            name_offset = block_id * MAX_ADAPTER_NAME_BYTES
            lora_name = self._lora_names[name_offset : name_offset + name_bytes].decode() or None
            contents[block_id] = BlockContent(
                block_hash, None if parent_hash == _NO_PARENT else parent_hash, token_ids, lora_name
            )
        return contents


class BlockRecord:
    """A replica's prefix cache and running sequences. A new one is empty, and costs no memory.

    The weight holder makes it, and each worker that it forks shares it.
    """

    def __init__(self, plan: MemoryPlan, max_num_seqs: int) -> None:
        groups = plan.kv_cache_groups
        self.tables = [CachedBlockTable(group.num_blocks, plan.block_size) for group in groups]
        table_bytes = _FIELDS_BYTES + _ID_BYTES * ceil_div(plan.max_model_len, plan.block_size)
        capacity = max_num_seqs * (_FIELDS_BYTES + len(groups) * table_bytes)
        # The sequences are written whole, to the buffer that is not the current one.
        self._buffers = [system.reserve_shared_memory(capacity) for _ in range(2)]
        self._lengths = _shared_words(2)
        self._current = _shared_words(1)

    def write_sequences(self, sequences: list[SequenceRecord]) -> None:
        data = msgspec.msgpack.encode(sequences)
        index = 1 - self._current[0]
        self._buffers[index][: len(data)] = data
        self._lengths[index] = len(data)
        self._current[0] = index

    def read_sequences(self) -> list[SequenceRecord]:
        index = self._current[0]
        data = self._buffers[index][: self._lengths[index]]
        return msgspec.msgpack.decode(data, type=list[SequenceRecord]) if data else []


def _shared_words(count: int) -> memoryview:
    return memoryview(system.reserve_shared_memory(count * _WORD_BYTES)).cast("q")
