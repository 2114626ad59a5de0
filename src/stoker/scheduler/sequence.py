"""A sequence, as the scheduler sees it: tokens known, tokens computed, and the blocks for them."""

import hashlib
from array import array
from collections.abc import Iterable


class Sequence:
    def __init__(
        self, number: int, tokens: Iterable[int], *, priority: int = 0, salt: str | None = None
    ) -> None:
        self.number = number
        self.priority = priority
        self.tokens = array("i", tokens)
        self.computed = 0
        self.blocks = array("i")
        # A cache hit yields no logits, so it may not pass a position whose logits are wanted.
        self.wants_logits_from: int | None = None
        self.cached: int | None = None  # Tokens that the cache supplied when it first ran.
        self.order = (0, 0)  # Lower runs first. The scheduler sets it.
        root = b"unsalted" if salt is None else b"salt:" + salt.encode()
        self._keys = [hashlib.sha256(root).digest()]

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the cache."""
        return len(self.tokens) - 1 if self.wants_logits_from is None else self.wants_logits_from

    def key(self, block: int, block_size: int) -> bytes:
        """Names a full block by its tokens, all those before it, and the salt."""
        while len(self._keys) <= block + 1:
            start = (len(self._keys) - 1) * block_size
            content = self.tokens[start : start + block_size].tobytes()
            self._keys.append(hashlib.sha256(self._keys[-1] + content).digest())
        return self._keys[block + 1]
