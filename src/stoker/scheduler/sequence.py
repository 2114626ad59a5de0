"""A sequence, as the scheduler sees it: tokens known, tokens computed, and the cache for them."""

import hashlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from stoker.messages import Picture

NO_SLOT = -1


@dataclass(slots=True)
class Table:
    """A block for each run of positions. Those before `first` were given back."""

    blocks: "array[int]"
    first: int = 0


@dataclass(slots=True)
class Slots:
    """Where a sequence's recurrent state lies."""

    own: int
    source: int  # Holds the state after the computed tokens. Before the first there is none.
    writes: dict[int, int] = field(default_factory=dict)  # In this step, by number of tokens.
    latest: bytes | None = None  # The key of the last snapshot taken while decoding.


class Sought(NamedTuple):
    """The store has been asked for a sequence."""

    had: int  # Tokens that the pools could supply before.
    needs: list[int]  # Units that its admission takes from each pool.
    shared: int = 0  # Tokens for which the store has the first pool's blocks.


class Lookup(NamedTuple):
    """What the prefix cache held of a waiting sequence."""

    hit: int  # Tokens that every pool can supply.
    shared: int  # Tokens that the first pool can.
    needs: list[int]  # Units that its admission takes from each pool.
    matched: int  # The first block after those that the first pool lacks.
    held: bool  # Whether another sequence holds the last shared block.


class Sequence:
    def __init__(
        self,
        number: int,
        tokens: Iterable[int],
        *,
        priority: int = 0,
        salt: str | None = None,
        pictures: Iterable[Picture] = (),
        group: int | None = None,
    ) -> None:
        self.number = number
        self.group = group  # Equal for the sequences of one request. None: it is the only one.
        self.priority = priority
        self.tokens = array("i", tokens)
        self.pictures = list(pictures)
        self.encoded: set[int] = set()  # The starts of the pictures whose features are at hand.
        self.computed = 0
        self.tables: dict[int, Table] = {}  # By the number of the pool.
        self.slots: Slots | None = None
        self.forks: tuple[int, ...] = ()  # Where later requests are likely to part from this one.
        # A cache hit yields no logits, so it may not pass a position whose logits are wanted.
        self.wants_logits_from: int | None = None
        self.cached: int | None = None  # Tokens that the cache supplied when it first ran.
        self.loaded = 0  # Those of them that came from the store.
        self.sought: Sought | None = None  # Since it last held blocks.
        self.lookup: Lookup | None = None  # Likewise.
        self.flying = False  # A step with it has begun, and is not committed yet.
        self.order = (0, 0)  # Lower runs first. The scheduler sets it.
        root = b"unsalted" if salt is None else b"salt:" + salt.encode()
        self._keys = [hashlib.sha256(root).digest()]
        self._sibling: tuple[Sequence, int] | None = None

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def reusable(self) -> int:
        """How many leading tokens may come from the cache."""
        return len(self.tokens) - 1 if self.wants_logits_from is None else self.wants_logits_from

    @property
    def root(self) -> bytes:
        """Stands for the salt."""
        return self._keys[0]

    @property
    def keys(self) -> list[bytes]:
        """Those that were asked for so far."""
        return self._keys[1:]

    def key(self, block: int, block_size: int) -> bytes:
        """Names a full block by its tokens and pictures, all those before it, and the salt."""
        if self._sibling:
            (sibling, length), self._sibling = self._sibling, None
            sibling.key(length // block_size - 1, block_size)
            self._keys = sibling._keys[: 1 + length // block_size]
        while len(self._keys) <= block + 1:
            start = (len(self._keys) - 1) * block_size
            content = self.tokens[start : start + block_size].tobytes()
            for picture in self.pictures_in(start, start + block_size):
                content += picture.start.to_bytes(4) + picture.digest
            self._keys.append(hashlib.sha256(self._keys[-1] + content).digest())
        return self._keys[block + 1]

    def share_keys(self, sibling: "Sequence", length: int) -> None:
        """Their first `length` tokens are the same, so only one of them need hash those."""
        self._sibling = sibling, length

    def replace_last(self, token: int, block_size: int) -> None:
        """For one that stood in for a token that was not known yet."""
        self.tokens[-1] = token
        del self._keys[1 + (len(self.tokens) - 1) // block_size :]

    def stop_running(self) -> None:
        """It must wait again, so a subclass frees what it can rebuild."""

    def pictures_in(self, start: int, stop: int) -> Iterator[Picture]:
        """Those that overlap these positions. For an empty range, the one that it would cut."""
        for index in range(bisect_right(self.pictures, start, key=_STOP), len(self.pictures)):
            if self.pictures[index].start >= stop:
                return
            yield self.pictures[index]

    def awaited(self, start: int) -> Picture | None:
        """The first picture from this position on that cannot be computed yet."""
        ahead = self.pictures_in(start, len(self.tokens))
        return next((picture for picture in ahead if picture.start not in self.encoded), None)


class Span(NamedTuple):
    sequence: Sequence
    start: int
    stop: int


_STOP = attrgetter("stop")
