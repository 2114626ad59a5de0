"""What each kind of cache asks of a sequence: pages of keys, a window of them, or a state."""

import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable

from stoker.messages import PoolPlan
from stoker.scheduler.pool import BlockPool
from stoker.scheduler.sequence import NO_SLOT, Sequence, Slots, Span, Table

# A state is as large as thousands of tokens' keys, so the store gets few of a stream's.
STORED_SNAPSHOT_TOKENS = 256


class Cache(ABC):
    """One pool, shared by the layers of one kind. A hit is a length, in whole blocks."""

    def __init__(
        self, number: int, plan: PoolPlan, block_size: int, caching: bool, storing: bool
    ) -> None:
        self.pool = BlockPool(plan.units)
        self.finished: dict[bytes, int] = {}  # Units for the store, sound until the next plan.
        self._number, self._plan, self._size = number, plan, block_size
        self._caching, self._storing = caching, storing

    @property
    @abstractmethod
    def hit_units(self) -> int | None:
        """How many a hit needs, back from its end. None: all."""

    @abstractmethod
    def need(self, sequence: Sequence, hit: int) -> int:
        """The units that admitting it would take from those available."""

    def blocks_of_hit(self, hit: int) -> range:
        stop = hit // self._size
        return range(0 if self.hit_units is None else max(0, stop - self.hit_units), stop)

    @abstractmethod
    def longest_hit(self, sequence: Sequence, limit: int) -> int: ...

    def has_room(self, need: int, running: int) -> bool:
        return need <= self.pool.available

    @abstractmethod
    def attach(self, sequence: Sequence, hit: int) -> None: ...

    def grow(self, sequence: Sequence) -> bool:
        """Take what the sequence must have to advance, if there is room."""
        return True

    def reach(self, sequence: Sequence) -> int:
        """How many of its known tokens it could have computed after this step."""
        return sys.maxsize

    def claim(self, span: Span) -> None:  # noqa: B027
        """The span is planned, though it may yet be shortened or left out."""

    def begin(self, span: Span) -> None:  # noqa: B027
        """The span is about to run."""

    @abstractmethod
    def room_for_guesses(self, sequence: Sequence) -> int: ...

    @abstractmethod
    def prepare_guesses(self, sequence: Sequence, count: int) -> None: ...

    @abstractmethod
    def commit(self, span: Span) -> None: ...

    @abstractmethod
    def held(self, sequence: Sequence) -> Iterable[int]: ...

    def find(self, sequence: Sequence, block: int) -> int | None:
        return self.pool.find(sequence.key(block, self._size))


class Pages(Cache):
    """A block for every few tokens. With a window, those behind it are given back."""

    @property
    def hit_units(self) -> int | None:
        return -(-(self._plan.window - 1) // self._size) if self._plan.window else None

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        stop = limit // self._size
        if not self._plan.window:
            misses = (block for block in range(stop) if self.find(sequence, block) is None)
            return next(misses, stop) * self._size
        block = stop
        while block > self._first(stop * self._size):
            block -= 1
            if self.find(sequence, block) is None:
                stop = block
        return stop * self._size

    def need(self, sequence: Sequence, hit: int) -> int:
        first = self._first(hit)
        shared = sum(map(self.pool.is_held, self._hits(sequence, hit)))
        return self._kept(sequence, first) - first - shared

    def has_room(self, need: int, running: int) -> bool:
        """For all that it keeps of its known tokens, and a block more for each that is running."""
        return need + running <= self.pool.available

    def attach(self, sequence: Sequence, hit: int) -> None:
        first, hits = self._first(hit), self._hits(sequence, hit)
        for block in hits:
            self.pool.hold(block)
        sequence.tables[self._number] = Table(array("i", [0] * first + hits), first)
        self.grow(sequence)

    def grow(self, sequence: Sequence) -> bool:
        table = sequence.tables[self._number]
        lacking = self._kept(sequence, table.first) - len(table.blocks)
        if lacking > self.pool.available:
            return False
        table.blocks.extend(self.pool.allocate() for _ in range(lacking))
        return True

    def reach(self, sequence: Sequence) -> int:
        # What a window borrows is soon given back, so it is not worth everyone's cached blocks.
        spare = self.pool.available // 2 if self._plan.window else self.pool.available
        return (len(sequence.tables[self._number].blocks) + spare) * self._size

    def claim(self, span: Span) -> None:
        blocks = span.sequence.tables[self._number].blocks
        while len(blocks) * self._size < span.stop:
            blocks.append(self.pool.allocate())

    def room_for_guesses(self, sequence: Sequence) -> int:
        return self.reach(sequence) - len(sequence.tokens)

    def prepare_guesses(self, sequence: Sequence, count: int) -> None:
        self.claim(Span(sequence, sequence.computed, len(sequence.tokens) + count))

    def commit(self, span: Span) -> None:
        sequence, size = span.sequence, self._size
        table = sequence.tables[self._number]
        for block in range(span.start // size, span.stop // size):
            if self._caching:
                self.pool.publish(table.blocks[block], sequence.key(block, size))
            if self._storing:
                self.finished[sequence.key(block, size)] = table.blocks[block]
        for block in range(table.first, self._first(span.stop)):
            # Or one long prompt would push everyone's last window out of the cache.
            wanted = any(self._first(fork) <= block < fork // size for fork in sequence.forks)
            self.pool.release([table.blocks[block]], cold=not wanted)
            table.first += 1

    def held(self, sequence: Sequence) -> Iterable[int]:
        table = sequence.tables[self._number]
        return table.blocks[table.first :]

    def _first(self, computed: int) -> int:
        """The first block that the next token sees."""
        window = self._plan.window
        return max(0, computed + 1 - window) // self._size if window else 0

    def _kept(self, sequence: Sequence, first: int) -> int:
        """The end of the blocks that it holds between steps. A long chunk borrows more."""
        return min(-(-len(sequence.tokens) // self._size), first + self._plan.request_units)

    def _hits(self, sequence: Sequence, hit: int) -> list[int]:
        found = (self.find(sequence, b) for b in range(self._first(hit), hit // self._size))
        return [block for block in found if block is not None]


class States(Cache):
    """A slot for each sequence, and spare ones for snapshots and guesses.

    A state cannot be rewound. But a step may read it from one slot and leave it in any others, so
    a snapshot or a hit copies nothing, and a wrong guess is undone by reading an earlier slot.
    """

    @property
    def hit_units(self) -> int:
        return 1

    def longest_hit(self, sequence: Sequence, limit: int) -> int:
        blocks = range(limit // self._size, 0, -1)
        return next((b for b in blocks if self.find(sequence, b - 1) is not None), 0) * self._size

    def need(self, sequence: Sequence, hit: int) -> int:
        source = self._snapshot(sequence, hit)
        return 1 + (source != NO_SLOT and not self.pool.is_held(source))

    def attach(self, sequence: Sequence, hit: int) -> None:
        if (source := self._snapshot(sequence, hit)) != NO_SLOT:
            self.pool.hold(source)
        sequence.slots = Slots(self.pool.allocate(), source)

    def begin(self, span: Span) -> None:
        sequence, start, stop = span
        slots = _slots(sequence)
        wanted = [fork for fork in sequence.forks if start < fork <= stop]
        kept = self._caching or self._is_stored(sequence, stop)
        if kept and sequence.pending == 1 and stop % self._size == 0 and not wanted:
            wanted = [stop]  # A stream may end at any moment, and be continued by its next turn.
        slots.writes = {stop: slots.own}
        slots.writes |= {p: self.pool.allocate() for p in wanted[: self.pool.available]}

    def room_for_guesses(self, sequence: Sequence) -> int:
        return self.pool.available

    def prepare_guesses(self, sequence: Sequence, count: int) -> None:
        for guess in range(count):
            _slots(sequence).writes[len(sequence.tokens) + 1 + guess] = self.pool.allocate()

    def commit(self, span: Span) -> None:
        sequence, slots = span.sequence, _slots(span.sequence)
        for position, slot in slots.writes.items():
            whole = position <= span.stop and position % self._size == 0
            if whole and slot != slots.own and self._is_stored(sequence, position):
                self.finished[sequence.key(position // self._size - 1, self._size)] = slot
            if self._caching and whole and slot != slots.own:
                key = sequence.key(position // self._size - 1, self._size)
                self.pool.publish(slot, key)
                if position not in sequence.forks:
                    self.pool.forget(slots.latest or b"")
                    slots.latest = key
        source = slots.writes[span.stop]
        self.pool.release([slot for slot in self.held(sequence) if slot not in (source, slots.own)])
        slots.source, slots.writes = source, {}

    def held(self, sequence: Sequence) -> Iterable[int]:
        slots = _slots(sequence)
        return {slots.own, slots.source, *slots.writes.values()} - {NO_SLOT}

    def _is_stored(self, sequence: Sequence, position: int) -> bool:
        spaced = position % STORED_SNAPSHOT_TOKENS < self._size
        return self._storing and (spaced or position in sequence.forks)

    def _snapshot(self, sequence: Sequence, hit: int) -> int:
        found = self.find(sequence, hit // self._size - 1) if hit else None
        return NO_SLOT if found is None else found


def _slots(sequence: Sequence) -> Slots:
    assert sequence.slots
    return sequence.slots
