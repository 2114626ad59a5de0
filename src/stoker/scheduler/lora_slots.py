"""Assigns LoRA adapters to slots, and holds sequences back until their adapters are loaded.

A sequence enters the waiting queue only once its adapter is in a slot, and keeps it there until it
finishes. So the rest of the scheduler knows nothing of adapters, and a sequence that waits for one
holds up no other.
"""

import itertools
from dataclasses import dataclass, field

from stoker.ipc.engine_messages import INSTANCE_ID_SHIFT
from stoker.ipc.lora_messages import AdapterPart, AdapterRef, FetchAdapterPart
from stoker.scheduler.output import NO_SLOT
from stoker.scheduler.sequence import Sequence

# So that a stalled API server does not hold up the others' requests.
FETCH_RETRY_SECONDS = 1
FETCH_GIVE_WAY_SECONDS = 5


@dataclass(eq=False, slots=True)
class _Slot:
    """One slot, and the adapter that it has or is being given."""

    index: int
    holds_matrices: bool
    digest: bytes | None = None
    num_users: int = 0  # Unfinished sequences that were let through.
    last_used: int = 0
    next_part: int | None = None  # While it is loading.
    source: Sequence | None = None  # The one whose API server has been asked for that part.
    asked_at: float = 0


@dataclass(slots=True)
class _Waiters:
    """The sequences that wait for one adapter."""

    adapter: AdapterRef
    turn: tuple[int, int]  # The priority and arrival of the most urgent.
    sequences: dict[Sequence, None] = field(default_factory=dict)


class LoraSlotManager:
    """Gives slots to adapters in order of priority and arrival.

    If none is free, the slot with the fewest sequences takes no more until it is, so a popular
    adapter cannot keep another waiting for ever.
    """

    def __init__(self, num_slots: int, num_matrix_slots: int) -> None:
        """The first `num_matrix_slots` can take an adapter that replaces matrices."""
        self._slots = [_Slot(index, index < num_matrix_slots) for index in range(num_slots)]
        self._resident: dict[bytes, _Slot] = {}  # Loaded or loading, by digest.
        self._waiting: dict[bytes, _Waiters] = {}
        self._clock = itertools.count(1)
        self._has_changed = False

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def _lacks_slots(self) -> bool:
        return not self._waiting.keys() <= self._resident.keys()

    def add(self, sequence: Sequence, priority: int) -> None:
        """Hold a new sequence until `take_ready` returns it."""
        adapter = sequence.adapter
        assert adapter
        turn = (priority, next(self._clock))
        waiters = self._waiting.setdefault(adapter.digest, _Waiters(adapter, turn))
        waiters.turn = min(waiters.turn, turn)
        waiters.sequences[sequence] = None
        self._has_changed = True

    def remove(self, sequence: Sequence) -> None:
        """Forget a finished sequence, whether or not it was still being held."""
        assert sequence.adapter
        digest = sequence.adapter.digest
        slot = self._resident.get(digest)
        self._has_changed = True
        if sequence.lora_slot is not None:
            assert slot
            slot.num_users -= 1
            slot.last_used = next(self._clock)
            return
        waiters = self._waiting[digest]
        del waiters.sequences[sequence]
        if slot and slot.source is sequence:  # Its API server may never answer.
            slot.source = None
        if not waiters.sequences:
            del self._waiting[digest]
            if slot and slot.next_part is not None:
                self._evict(slot)

    def take_ready(self) -> list[Sequence]:
        """Assign slots, and return the sequences that have now got theirs."""
        if not self._has_changed:
            return []
        self._has_changed = False
        ready = []
        unclaimed = [slot for slot in self._slots if slot.next_part is None]
        for waiters in sorted(self._waiting.values(), key=lambda each: each.turn):
            slot = self._resident.get(waiters.adapter.digest)
            if slot in unclaimed:
                ready += self._let_through(slot)
            elif slot is None:  # One that is being displaced claims another once it has left.
                self._claim_slot(waiters.adapter, unclaimed)
            if not unclaimed:
                break
        return ready

    def slots_of(self, sequences: list[Sequence]) -> list[int]:
        """`TokenBatch.lora_slots` for a batch of these sequences."""
        if not any(sequence.adapter for sequence in sequences):
            return []
        return [NO_SLOT if each.lora_slot is None else each.lora_slot for each in sequences]

    def take_fetches(self, now: float) -> list[FetchAdapterPart]:
        """The parts of adapters to ask for now.

        A late one is asked of another API server. With none to ask, the load gives way to any
        adapter that has no slot.
        """
        fetches = []
        for digest, slot in list(self._resident.items()):
            if slot.next_part is None or (
                slot.source and now < slot.asked_at + FETCH_RETRY_SECONDS
            ):
                continue
            if source := self._choose_source(self._waiting[digest], slot.source):
                slot.source, slot.asked_at = source, now
                fetches.append(FetchAdapterPart(source.request_id, slot.next_part))
            elif now >= slot.asked_at + FETCH_GIVE_WAY_SECONDS and self._lacks_slots:
                waiters = self._waiting[digest]
                waiters.turn = (
                    max(each.turn[0] for each in self._waiting.values()),
                    next(self._clock),
                )
                self._evict(slot)
                self._has_changed = True
        return fetches

    def slot_for(self, part: AdapterPart) -> int | None:
        """The slot into which to load a part, or None if it is no longer wanted."""
        slot = self._resident.get(part.digest)
        return slot.index if slot and slot.next_part == part.index else None

    def mark_loaded(self, part: AdapterPart) -> list[Sequence]:
        """Note that a part is in its slot. After the last, return the sequences that waited."""
        slot = self._resident[part.digest]
        slot.source = None
        slot.next_part = None if part.is_last else part.index + 1
        self._has_changed = True
        return self._let_through(slot) if part.is_last else []

    def _choose_source(self, waiters: _Waiters, late: Sequence | None) -> Sequence | None:
        """The first sequence that waits, after those of a late one's API server have gone last."""
        if late:
            late_server = late.request_id >> INSTANCE_ID_SHIFT
            waiters.sequences = dict.fromkeys(
                sorted(
                    waiters.sequences,
                    key=lambda each: each.request_id >> INSTANCE_ID_SHIFT == late_server,
                )
            )
        first = next(iter(waiters.sequences))
        return None if first is late else first

    def _claim_slot(self, adapter: AdapterRef, unclaimed: list[_Slot]) -> None:
        """Reserve the best of these slots for an adapter, and start loading if it is free."""
        suitable = [
            slot for slot in unclaimed if slot.holds_matrices or not adapter.replaces_matrices
        ]
        if not suitable:
            return
        slot = min(suitable, key=_eviction_order)
        unclaimed.remove(slot)
        if not slot.num_users:
            self._evict(slot)
            slot.digest, slot.next_part = adapter.digest, 0
            self._resident[adapter.digest] = slot

    def _let_through(self, slot: _Slot) -> list[Sequence]:
        assert slot.digest
        sequences = list(self._waiting.pop(slot.digest).sequences)
        slot.num_users += len(sequences)
        for sequence in sequences:
            sequence.lora_slot = slot.index
        return sequences

    def _evict(self, slot: _Slot) -> None:
        if slot.digest:
            del self._resident[slot.digest]
        slot.digest = slot.next_part = slot.source = None
        slot.last_used = 0


def _eviction_order(slot: _Slot) -> tuple[int, int, int]:
    """Free slots go first, the least recently used of them. Those for matrices are spared.

    Among busy slots, ties go by index alone, so the one that drains changes only a few times.
    """
    return slot.num_users, 0 if slot.num_users else slot.last_used, -slot.index
