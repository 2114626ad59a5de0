"""The blocks of one KV cache group: reference counts, lookup by block hash, and LRU eviction."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class BlockContent(NamedTuple):
    """What a full block stands for. A recurrent snapshot is the state after these tokens."""

    block_hash: bytes
    parent_hash: bytes | None  # None for a sequence's first block.
    token_ids: bytes  # As int32.
    lora_name: str | None = None  # Only for KV cache events.


class CacheChange(NamedTuple):
    """A block has entered the prefix cache, or has left it."""

    block_id: int
    content: BlockContent
    is_cached: bool


class BlockPool:
    """Allocates block ids. In a recurrent group, a block is a slot that holds one state.

    Each block is in one of four states: held by sequences, cached and evictable, free, or never
    yet touched.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # Called with the hash of each block that leaves the prefix cache.
        self.on_evict: Callable[[bytes], None] | None = None
        self._ref_counts: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._free: list[int] = []
        self._first_untouched = 0
        self._block_by_hash: dict[bytes, int] = {}
        self._content_by_block: dict[int, BlockContent] = {}
        self._watchers: list[list[CacheChange]] = []
        self._adopted: set[int] = set()  # From the previous worker, and not allocated since.

    @property
    def num_available(self) -> int:
        """How many blocks no sequence holds, including the cached ones."""
        return self.num_blocks - len(self._ref_counts)

    @property
    def num_touched(self) -> int:
        """How many blocks have ever been used. They have the lowest ids."""
        return self._first_untouched

    def adopt(self, blocks: dict[int, BlockContent | None]) -> None:
        """Start with the previous worker's blocks, in the order in which they are to be evicted.

        One with no content is in no prefix cache, and waits for its sequence to be resubmitted.
        """
        self._adopted = set(blocks)
        self._evictable = OrderedDict.fromkeys(blocks)
        self._first_untouched = max(blocks, default=-1) + 1
        self._free = [block for block in range(self._first_untouched) if block not in blocks]
        for block, content in blocks.items():
            if content:
                self.cache_block(block, content)

    def is_adopted(self, block: int) -> bool:
        """Whether a block is as the previous worker left it, and may be held."""
        return block in self._adopted and (block in self._evictable or self.is_held(block))

    def allocate(self) -> int:
        """Take a free block, or else an untouched one, or else evict a cached one.

        Untouched memory costs page faults, and eviction costs cache hits.
        """
        if self._free:
            block = self._free.pop()
        elif self._first_untouched < self.num_blocks:
            block = self._first_untouched
            self._first_untouched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            if block in self._content_by_block:
                self._uncache(block)
        self._adopted.discard(block)
        self._ref_counts[block] = 1
        return block

    def get_cached_block(self, block_hash: bytes) -> int | None:
        return self._block_by_hash.get(block_hash)

    def mark_recently_used(self, block: int) -> None:
        if block in self._evictable:
            self._evictable.move_to_end(block)

    def is_held(self, block: int) -> bool:
        return block in self._ref_counts

    def hold(self, block: int) -> None:
        """Add a reference to a cached block."""
        self._evictable.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def free_blocks(self, blocks: Sequence[int], *, evict_first: bool = False) -> None:
        """Drop one reference to each block. Those with a hash stay cached until evicted."""
        # Last first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                if block in self._content_by_block:
                    self._evictable[block] = None
                    self._evictable.move_to_end(block, last=not evict_first)
                else:
                    self._free.append(block)

    def would_free(self, blocks: Iterable[int], count: int) -> bool:
        """Whether dropping these references would make at least `count` more blocks available."""
        dropped = Counter[int]()
        for block in blocks:
            dropped[block] += 1
            if dropped[block] == self._ref_counts[block]:
                count -= 1
            if count <= 0:
                return True
        return count <= 0

    def cache_block(self, block: int, content: BlockContent) -> None:
        """Put a full block in the prefix cache, unless it or its content is there already."""
        if content.block_hash not in self._block_by_hash and block not in self._content_by_block:
            self._block_by_hash[content.block_hash] = block
            self._content_by_block[block] = content
            for changes in self._watchers:
                changes.append(CacheChange(block, content, is_cached=True))

    def evict(self, block_hash: bytes) -> None:
        """Take the block with this hash, if there is one, out of the prefix cache."""
        if (block := self._block_by_hash.get(block_hash)) is not None:
            self._uncache(block)
            if block in self._evictable:
                del self._evictable[block]
                self._free.append(block)

    def cached_contents(self) -> list[BlockContent]:
        """All that the prefix cache holds, in no particular order."""
        return list(self._content_by_block.values())

    def watch(self) -> list[CacheChange]:
        """A list to which each later change of the prefix cache is added. The caller empties it."""
        self._watchers.append([])
        return self._watchers[-1]

    def check_invariants(self, ref_counts: dict[int, int]) -> None:
        """Assert that the pool is consistent, and agrees with references counted elsewhere."""
        assert self._ref_counts == ref_counts
        touched = sorted([*ref_counts, *self._evictable, *self._free])
        assert touched == list(range(self._first_untouched))
        assert self._first_untouched <= self.num_blocks
        hashes = {content.block_hash: block for block, content in self._content_by_block.items()}
        assert hashes == self._block_by_hash
        assert self._evictable.keys() >= self._content_by_block.keys() - ref_counts.keys()
        assert self._evictable.keys() <= self._content_by_block.keys() | self._adopted

    def _uncache(self, block: int) -> None:
        content = self._content_by_block.pop(block)
        del self._block_by_hash[content.block_hash]
        if self.on_evict:
            self.on_evict(content.block_hash)
        for changes in self._watchers:
            changes.append(CacheChange(block, content, is_cached=False))
