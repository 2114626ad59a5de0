"""The blocks or slots of one pool: who holds them, and which can be found by their content."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is held, or cached and evictable, or free, or fresh and never yet touched."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._free: list[int] = []
        self._fresh = 0
        self._by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def allocate(self) -> int:
        # Fresh memory costs page faults, and eviction costs hits.
        if self._free:
            block = self._free.pop()
        elif self._fresh < self.size:
            block = self._fresh
            self._fresh += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_key[self._key_of.pop(block)]
        self._holders[block] = 1
        return block

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def refresh(self, block: int) -> None:
        if block in self._evictable:
            self._evictable.move_to_end(block)

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def hold(self, block: int) -> None:
        self._evictable.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, blocks: Sequence[int], *, cold: bool = False) -> None:
        """Cold ones are the first to be evicted."""
        # Last first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._key_of:
                    self._evictable[block] = None
                    self._evictable.move_to_end(block, last=not cold)
                else:
                    self._free.append(block)

    def would_free(self, blocks: Iterable[int], count: int) -> bool:
        """Whether releasing these would make at least `count` more available."""
        released = Counter[int]()
        for block in blocks:
            released[block] += 1
            if released[block] == self._holders[block]:
                count -= 1
            if count <= 0:
                return True
        return count <= 0

    def publish(self, block: int, key: bytes) -> None:
        if key not in self._by_key and block not in self._key_of:
            self._by_key[key], self._key_of[block] = block, key

    def forget(self, key: bytes) -> None:
        if (block := self._by_key.pop(key, None)) is not None:
            del self._key_of[block]
            if block in self._evictable:
                del self._evictable[block]
                self._free.append(block)

    def audit(self, held: dict[int, int]) -> None:
        """Check the books against a count of each block's holders made elsewhere."""
        assert self._holders == held
        assert sorted([*held, *self._evictable, *self._free]) == list(range(self._fresh))
        assert self._fresh <= self.size
        assert {key: block for block, key in self._key_of.items()} == self._by_key
        assert self._evictable.keys() == self._key_of.keys() - held.keys()
