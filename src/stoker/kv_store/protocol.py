"""Messages between the ranks and the KV store. A rank never depends on getting an answer.

A Fetch is answered by a Found, any number of Blocks, and a Done. Positions are in blocks.
"""

from collections.abc import Iterator

from blake3 import blake3
from msgspec import Struct

from stoker.ipc.engine_messages import TransferSource
from stoker.kv_store.bulk_channel import Bytes

MAX_BATCH_BYTES = 4 << 20  # Of one message's payload, unless a single block is larger.
MAX_BATCH_BLOCKS = 64


class ShardNamespace(Struct, frozen=True):
    """The store keys for one rank's shard of the blocks of one KV cache group of one model."""

    prefix: bytes  # A hash of the model, the KV cache group and the shard.
    block_bytes: int  # Of this shard of a block.

    def store_key(self, block_hash: bytes) -> bytes:
        """The key of the entry that holds this shard of a block. It also names the file."""
        return blake3(self.prefix + block_hash).digest()


class GroupQuery(Struct):
    """The blocks that one KV cache group needs for a hit."""

    namespaces: list[ShardNamespace]
    # For each candidate end, the first block that is needed. None means all from `start_block` on.
    window_starts: dict[int, int] | None
    start_block: int = 0

    @property
    def block_bytes(self) -> int:
        """The size of a block, with all of its shards."""
        return sum(namespace.block_bytes for namespace in self.namespaces)

    def needed_blocks(self, hit_end: int) -> range:
        """The blocks that must be loaded for a hit that ends at `hit_end`."""
        if self.window_starts is None:
            return range(self.start_block, hit_end)
        return range(self.window_starts.get(hit_end, hit_end), hit_end)  # A miss ends at 0.


class Fetch(Struct, tag=True):
    """Asks the store to look up the longest prefix of a sequence, and to send its blocks."""

    fetch_id: int
    block_hashes: list[bytes]  # Of the sequence's blocks, from its first.
    candidate_ends: list[int]  # Where a hit may end, in ascending order.
    groups: list[GroupQuery]  # One for each KV cache group.
    source: TransferSource | None = None  # A prefill server to ask, in place of the tiers.

    def count_blocks(self, hit_end: int) -> int:
        return sum(len(query.needed_blocks(hit_end)) for query in self.groups)

    def split_into_batches(self, hit_end: int) -> Iterator["Blocks"]:
        """The messages that carry a hit, in order."""
        for group_index, query in enumerate(self.groups):
            batch_size = blocks_per_batch(query.block_bytes)
            for first in query.needed_blocks(hit_end)[::batch_size]:
                block_hashes = self.block_hashes[first : min(first + batch_size, hit_end)]
                yield Blocks(self.fetch_id, group_index, block_hashes)


class Cancel(Struct, tag=True):
    """Stops a Fetch, as its request was aborted or has stopped waiting."""

    fetch_id: int
    timed_out: bool


class Put(Struct, tag=True):
    """Saves one shard of some blocks. The payload has a row for each block hash."""

    namespace: ShardNamespace
    block_hashes: list[bytes]
    num_unsent: int = 0  # Rows that the rank has dropped since its last Put.


class Touch(Struct, tag=True):
    """Marks blocks as recently used, after a hit in the worker's own prefix cache."""

    group_index: int
    namespaces: list[ShardNamespace]
    block_hashes: list[bytes]


class Delete(Struct, tag=True):
    """Removes blocks that must not be reused, such as those of a request that gave NaN."""

    namespaces: list[ShardNamespace]
    block_hashes: list[bytes]


class Found(Struct, tag=True):
    """The result of a Fetch's lookup."""

    fetch_id: int
    hit_end: int  # 0 for a miss.
    shared_end: int  # How far the full-attention group alone matches, which may be further.
    num_blocks: int  # How many blocks follow, over all groups.


class Blocks(Struct, tag=True):
    """Some blocks of a Fetch. The payload has, for each namespace in turn, a row for each hash."""

    fetch_id: int
    group_index: int
    block_hashes: list[bytes]


class Done(Struct, tag=True):
    """Ends a Fetch, after its last block or the first that could not be read."""

    fetch_id: int


class Missing(Struct, tag=True):
    """Blocks of a Touch or a transfer that the store lacks, for the driver to save again."""

    group_index: int
    block_hashes: list[bytes]


ToStore = Fetch | Cancel | Put | Touch | Delete
FromStore = Found | Blocks | Done | Missing


def join_shards(blocks: list[list[Bytes]]) -> bytes:
    """Make the payload of a Blocks message from the shards of each block."""
    by_namespace = zip(*blocks, strict=True)
    return b"".join([row for rows in by_namespace for row in rows])


def blocks_per_batch(block_bytes: int) -> int:
    """How many blocks of this size go in one message."""
    return max(1, min(MAX_BATCH_BLOCKS, MAX_BATCH_BYTES // block_bytes))
