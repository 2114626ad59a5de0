"""The manager of each kind of KV cache group: full attention, window or chunk, recurrent state."""

import sys
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable

from stoker.intmath import ceil_div, window_start
from stoker.ipc.model_info import KVCacheGroupPlan
from stoker.scheduler.block_pool import BlockPool
from stoker.scheduler.output import NO_SLOT
from stoker.scheduler.sequence import BlockTable, ScheduledSeq, Sequence, StateSlots

# While a sequence decodes, the KV store gets a snapshot of its state only this often. A state is as
# large as the KV cache of thousands of tokens.
STORED_SNAPSHOT_INTERVAL_TOKENS = 256
# While a sequence decodes, its state is kept for the next worker this often. To keep one, the next
# step writes to a spare slot, which on a CPU takes a third longer than an update in place.
KEPT_STATE_INTERVAL_TOKENS = 4
# With no more than this fraction of the slots available, a step updates a state in place. The rest
# are left for admissions, which matter more than a quick recovery.
MIN_SPARE_SLOTS_FRACTION = 0.25


class CacheManager(ABC):
    """Gives sequences the blocks of one KV cache group, which all layers of one kind share.

    A `hit` is the length of a cached prefix in tokens, and always a whole number of blocks.
    """

    def __init__(
        self,
        group_id: int,
        plan: KVCacheGroupPlan,
        block_size: int,
        *,
        prefix_caching: bool,
        saves_to_store: bool,
    ) -> None:
        self.pool = BlockPool(plan.num_blocks)
        # Full blocks for the KV store, by hash. They stay valid until the next step is scheduled.
        self.blocks_to_save: dict[bytes, int] = {}
        self._group_id = group_id
        self.plan = plan
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._saves_to_store = saves_to_store

    @abstractmethod
    def blocks_of_hit(self, hit: int) -> range:
        """The indices of the blocks that this hit needs."""

    def get_cached_block(self, sequence: Sequence, index: int) -> int | None:
        """The id of the sequence's block at this index, if the prefix cache has it."""
        return self.pool.get_cached_block(sequence.block_hash(index, self._block_size))

    @abstractmethod
    def find_longest_cache_hit(self, sequence: Sequence, limit: int) -> int:
        """The longest hit of at most `limit` tokens that this group can supply."""

    @abstractmethod
    def num_blocks_needed(self, sequence: Sequence, hit: int) -> int:
        """How many available blocks it would take to admit the sequence with this hit."""

    def has_room(self, num_blocks: int, num_running: int) -> bool:
        """Whether a sequence that needs this many blocks can join those that are running."""
        return num_blocks <= self.pool.num_available

    @abstractmethod
    def admit(self, sequence: Sequence, hit: int) -> None:
        """Give a sequence the cached blocks of its hit, and the new ones that it needs."""

    @abstractmethod
    def can_adopt(self, num_tokens: int, tables: dict[int, BlockTable]) -> bool:
        """Whether a sequence can go on after this many tokens, from another worker's blocks."""

    @abstractmethod
    def adopt(
        self, sequence: Sequence, num_tokens: int, tables: dict[int, BlockTable], state_slot: int
    ) -> None:
        """Give a sequence the blocks in which another worker computed this many of its tokens."""

    def grow(self, sequence: Sequence) -> bool:
        """Allocate what a running sequence must have to advance. False if there is no room."""
        return True

    def max_computable_tokens(self, sequence: Sequence) -> int:
        """The length up to which the available blocks let this step compute the sequence."""
        return sys.maxsize

    def allocate_slots(self, scheduled: ScheduledSeq) -> None:  # noqa: B027
        """Allocate for positions that are planned, though they may yet be left out of the step."""

    def begin_step(self, scheduled: ScheduledSeq) -> None:  # noqa: B027
        """Prepare for positions that are certain to run."""

    @abstractmethod
    def max_draft_tokens(self, sequence: Sequence) -> int:
        """For how many draft tokens there is room without preempting."""

    @abstractmethod
    def allocate_draft_slots(self, sequence: Sequence, count: int) -> None:
        """Allocate for this many draft tokens after the known tokens."""

    @abstractmethod
    def commit(self, scheduled: ScheduledSeq) -> None:
        """Cache the blocks that these positions filled, and free those no longer needed."""

    def confirm(self, sequence: Sequence) -> bool:
        """Keep what another worker needs to go on from its computed tokens, if that is possible."""
        return True

    @abstractmethod
    def held_blocks(self, sequence: Sequence) -> Iterable[int]: ...


class PagedManager(CacheManager):
    """The paged KV cache of attention layers. Blocks before the window or chunk are freed."""

    def blocks_of_hit(self, hit: int) -> range:
        return range(self._first_visible_block(hit), hit // self._block_size)

    def find_longest_cache_hit(self, sequence: Sequence, limit: int) -> int:
        stop = limit // self._block_size
        if not self.plan.sliding_window:
            misses = (i for i in range(stop) if self.get_cached_block(sequence, i) is None)
            return next(misses, stop) * self._block_size
        index = stop
        while index > self._first_visible_block(stop * self._block_size):
            index -= 1
            if self.get_cached_block(sequence, index) is None:
                stop = index
        return stop * self._block_size

    def num_blocks_needed(self, sequence: Sequence, hit: int) -> int:
        first = self._first_visible_block(hit)
        shared = [block for block in self._hit_blocks(sequence, hit) if self.pool.is_held(block)]
        return self._table_length(sequence, first) - first - len(shared)

    def has_room(self, num_blocks: int, num_running: int) -> bool:
        # One block is left for each running sequence to grow into.
        return num_blocks + num_running <= self.pool.num_available

    def admit(self, sequence: Sequence, hit: int) -> None:
        first = self._first_visible_block(hit)
        hit_blocks = self._hit_blocks(sequence, hit)
        for block in hit_blocks:
            self.pool.hold(block)
        block_ids = array("i", [0] * first + hit_blocks)
        sequence.block_tables[self._group_id] = BlockTable(block_ids, first)
        self.grow(sequence)

    def can_adopt(self, num_tokens: int, tables: dict[int, BlockTable]) -> bool:
        # With async scheduling, the window may have moved on with a step that never completed.
        return tables[self._group_id].first_held <= self._first_visible_block(num_tokens)

    def adopt(
        self, sequence: Sequence, num_tokens: int, tables: dict[int, BlockTable], state_slot: int
    ) -> None:
        table = sequence.block_tables[self._group_id] = tables[self._group_id]
        size = self._block_size
        for index in range(table.first_held, len(table.block_ids)):
            self.pool.hold(table.block_ids[index])
            if self._prefix_caching and index < num_tokens // size:
                self.pool.cache_block(table.block_ids[index], sequence.block_content(index, size))

    def grow(self, sequence: Sequence) -> bool:
        table = sequence.block_tables[self._group_id]
        num_missing = self._table_length(sequence, table.first_held) - len(table.block_ids)
        if num_missing <= 0:
            return True
        if num_missing > self.pool.num_available:
            return False
        table.block_ids.extend(self.pool.allocate() for _ in range(num_missing))
        return True

    def max_computable_tokens(self, sequence: Sequence) -> int:
        num_spare = self.pool.num_available
        if self.plan.sliding_window:
            # A window frees these blocks soon, so they are not worth evicting the whole cache.
            num_spare //= 2
        return (len(sequence.block_tables[self._group_id].block_ids) + num_spare) * self._block_size

    def allocate_slots(self, scheduled: ScheduledSeq) -> None:
        block_ids = scheduled.sequence.block_tables[self._group_id].block_ids
        while len(block_ids) * self._block_size < scheduled.stop:
            block_ids.append(self.pool.allocate())

    def max_draft_tokens(self, sequence: Sequence) -> int:
        return self.max_computable_tokens(sequence) - len(sequence.token_ids)

    def allocate_draft_slots(self, sequence: Sequence, count: int) -> None:
        stop = len(sequence.token_ids) + count
        self.allocate_slots(ScheduledSeq(sequence, sequence.num_computed_tokens, stop))

    def commit(self, scheduled: ScheduledSeq) -> None:
        sequence, start, stop = scheduled
        size = self._block_size
        table = sequence.block_tables[self._group_id]
        for index in range(start // size, stop // size):
            if self._prefix_caching:
                self.pool.cache_block(table.block_ids[index], sequence.block_content(index, size))
            if self._saves_to_store:
                self.blocks_to_save[sequence.block_hash(index, size)] = table.block_ids[index]
        for index in range(table.first_held, self._first_visible_block(stop)):
            # Blocks that no likely hit needs are evicted first. Otherwise one long prompt would
            # push every other request's last window out of the cache.
            is_wanted = any(
                self._first_visible_block(position) <= index < position // size
                for position in sequence.snapshot_positions
            )
            self.pool.free_blocks([table.block_ids[index]], evict_first=not is_wanted)
            table.first_held += 1

    def held_blocks(self, sequence: Sequence) -> Iterable[int]:
        table = sequence.block_tables[self._group_id]
        return table.block_ids[table.first_held :]

    def _first_visible_block(self, position: int) -> int:
        """The index of the first block to which the token at this position attends."""
        first = window_start(position, self.plan.sliding_window, self.plan.is_chunked)
        return first // self._block_size

    def _table_length(self, sequence: Sequence, first_held: int) -> int:
        """How long its block table must be between steps. A long chunk allocates more."""
        num_blocks = ceil_div(len(sequence.token_ids), self._block_size)
        return min(num_blocks, first_held + self.plan.blocks_per_request)

    def _hit_blocks(self, sequence: Sequence, hit: int) -> list[int]:
        found = (self.get_cached_block(sequence, index) for index in self.blocks_of_hit(hit))
        return [block for block in found if block is not None]


class RecurrentManager(CacheManager):
    """The state of recurrent layers: a slot for each sequence, and more for snapshots and drafts.

    A state cannot be rewound. But a step may read it from one slot and write it to any others, so
    a snapshot or a hit copies nothing, and a rejected draft token is undone by reading an earlier
    slot. In the same way a recent state is kept intact, in case the worker is killed in a step.
    """

    def blocks_of_hit(self, hit: int) -> range:
        stop = hit // self._block_size
        return range(max(0, stop - 1), stop)

    def find_longest_cache_hit(self, sequence: Sequence, limit: int) -> int:
        for num_blocks in range(limit // self._block_size, 0, -1):
            if self.get_cached_block(sequence, num_blocks - 1) is not None:
                return num_blocks * self._block_size
        return 0

    def num_blocks_needed(self, sequence: Sequence, hit: int) -> int:
        snapshot = self._find_snapshot(sequence, hit)
        return 1 if snapshot == NO_SLOT or self.pool.is_held(snapshot) else 2

    def admit(self, sequence: Sequence, hit: int) -> None:
        if (snapshot := self._find_snapshot(sequence, hit)) != NO_SLOT:
            self.pool.hold(snapshot)
        sequence.state_slots = StateSlots(own=self.pool.allocate(), source=snapshot)

    def can_adopt(self, num_tokens: int, tables: dict[int, BlockTable]) -> bool:
        return self.pool.num_available >= 2  # The state, and a slot to write the next one to.

    def adopt(
        self, sequence: Sequence, num_tokens: int, tables: dict[int, BlockTable], state_slot: int
    ) -> None:
        self.pool.hold(state_slot)
        sequence.state_slots = StateSlots(own=self.pool.allocate(), source=state_slot)

    def begin_step(self, scheduled: ScheduledSeq) -> None:
        sequence, start, stop = scheduled
        snapshots = [p for p in sequence.snapshot_positions if start < p <= stop]
        is_kept = self._prefix_caching or self._is_saved(sequence, stop)
        decodes_end_of_block = sequence.num_uncomputed_tokens == 1 and stop % self._block_size == 0
        if is_kept and decodes_end_of_block and not snapshots:
            snapshots = [stop]  # A reply may end at any moment, and the next turn continues it.
        slots = _slots_of(sequence)
        slots.writes = {p: self.pool.allocate() for p in snapshots[: self.pool.num_available]}
        if stop in slots.writes:
            return
        if slots.own == slots.confirmed or (slots.own == slots.source and slots.keeps_source):
            if self.pool.num_available > MIN_SPARE_SLOTS_FRACTION * self.pool.num_blocks:
                slots.own = self.pool.allocate()
            else:
                self._set_confirmed(slots, NO_SLOT)
                sequence.num_confirmed_tokens = 0
        slots.writes[stop] = slots.own

    def max_draft_tokens(self, sequence: Sequence) -> int:
        return self.pool.num_available

    def allocate_draft_slots(self, sequence: Sequence, count: int) -> None:
        for index in range(count):
            _slots_of(sequence).writes[len(sequence.token_ids) + 1 + index] = self.pool.allocate()

    def commit(self, scheduled: ScheduledSeq) -> None:
        sequence, start, stop = scheduled
        slots = _slots_of(sequence)
        for position, slot in slots.writes.items():
            if slot != slots.own and position <= stop and position % self._block_size == 0:
                self._keep_snapshot(sequence, position, slot)
        source = slots.writes[stop]
        kept = (source, slots.own, slots.confirmed)
        self.pool.free_blocks([slot for slot in self.held_blocks(sequence) if slot not in kept])
        slots.source = source
        slots.keeps_source = stop - start > 1 or stop % KEPT_STATE_INTERVAL_TOKENS == 0
        slots.writes = {}

    def confirm(self, sequence: Sequence) -> bool:
        slots = _slots_of(sequence)
        # With async scheduling the next step has been launched, and may update the state in place.
        if slots.source in slots.writes.values():
            return False
        if slots.source == slots.own and not slots.keeps_source:
            return False
        self._set_confirmed(slots, slots.source)
        return True

    def held_blocks(self, sequence: Sequence) -> Iterable[int]:
        slots = _slots_of(sequence)
        return {slots.own, slots.source, slots.confirmed, *slots.writes.values()} - {NO_SLOT}

    def _set_confirmed(self, slots: StateSlots, slot: int) -> None:
        if slots.confirmed not in (NO_SLOT, slots.own, slots.source):
            self.pool.free_blocks([slots.confirmed])
        slots.confirmed = slot

    def _keep_snapshot(self, sequence: Sequence, position: int, slot: int) -> None:
        """Cache and save a snapshot. Of those taken while decoding, only the last stays cached."""
        index = position // self._block_size - 1
        if self._is_saved(sequence, position):
            self.blocks_to_save[sequence.block_hash(index, self._block_size)] = slot
        if self._prefix_caching:
            content = sequence.block_content(index, self._block_size)
            self.pool.cache_block(slot, content)
            if position not in sequence.snapshot_positions:
                slots = _slots_of(sequence)
                if slots.latest_snapshot:
                    self.pool.evict(slots.latest_snapshot)
                slots.latest_snapshot = content.block_hash

    def _is_saved(self, sequence: Sequence, position: int) -> bool:
        """Whether a snapshot at this position goes to the KV store."""
        is_on_interval = position % STORED_SNAPSHOT_INTERVAL_TOKENS < self._block_size
        return self._saves_to_store and (is_on_interval or position in sequence.snapshot_positions)

    def _find_snapshot(self, sequence: Sequence, hit: int) -> int:
        slot = self.get_cached_block(sequence, hit // self._block_size - 1) if hit else None
        return NO_SLOT if slot is None else slot


def _slots_of(sequence: Sequence) -> StateSlots:
    assert sequence.state_slots
    return sequence.state_slots
