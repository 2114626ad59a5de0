"""The running sequences: admission, preemption, and the choice of which one to preempt.

A sequence that gives its batch slot to another request is paused: it waits in the queue, but keeps
its blocks until they are needed. One that gives up its blocks is preempted, and later recomputed.
"""

from bisect import insort
from collections import Counter
from itertools import chain

from stoker.config import CacheConfig
from stoker.scheduler.kv_cache_manager import CacheManager
from stoker.scheduler.prefix_cache import PrefixCache
from stoker.scheduler.prompt_logprobs import MAX_CACHED_LOGPROBS_BYTES, PromptLogprobsCache
from stoker.scheduler.request_queue import RequestQueue, SequenceGroup
from stoker.scheduler.sequence import BlockTable, ExternalLookup, PrefixLookup, Sequence

# A chat prompt ends with about this many tokens that open the reply. The next turn's template may
# spell them differently, so the next turn is expected to diverge before them.
GENERATION_PROMPT_TOKENS = 8


class RunningBatch:
    """Moves sequences between the waiting queue and the `max_num_seqs` batch slots."""

    def __init__(
        self,
        managers: list[CacheManager],
        cache: CacheConfig,
        max_num_seqs: int,
        *,
        bidirectional_mm: bool,
        has_store: bool,
        loads_from_store: bool,
    ) -> None:
        self.managers = managers
        self.max_num_seqs = max_num_seqs
        self.loads_from_store = loads_from_store
        self.queue = RequestQueue()
        self.prompt_logprobs = PromptLogprobsCache(
            cache.block_size, MAX_CACHED_LOGPROBS_BYTES if cache.enable_prefix_caching else 0
        )
        self.prefix_cache = PrefixCache(
            managers,
            self.prompt_logprobs,
            cache.block_size,
            is_enabled=cache.enable_prefix_caching or loads_from_store,
            bidirectional_mm=bidirectional_mm,
        )
        self.running: list[Sequence] = []  # The most urgent first.
        self.paused: dict[Sequence, None] = {}  # The earliest first.
        self.looked_up: set[Sequence] = set()  # In the KV store, and not yet admitted.
        self.num_preemptions = 0
        # The scheduler takes these three lists, for the metrics and for the model runner.
        self.preempted_ids: list[int] = []
        self.suspended_ids: list[int] = []  # Preempted or paused.
        self.restarted_ids: list[int] = []  # Preempted.
        self._block_size = cache.block_size
        self._prefix_caching = cache.enable_prefix_caching
        self._has_store = has_store
        # A waiting sequence for which `find_block_victim` has searched in vain.
        self._without_victim: Sequence | None = None

    def admit(self, sequence: Sequence, lookup: PrefixLookup) -> None:
        """Start a waiting sequence from its prefix cache hit. The lookup must be exact and fit."""
        self._start_running(sequence)
        self.looked_up.discard(sequence)
        hit = lookup.num_hit_tokens
        self.prompt_logprobs.take_hit(sequence, hit)
        for manager in self.managers:
            manager.admit(sequence, hit)
        external = sequence.external_lookup or ExternalLookup(hit, [], hit)
        sequence.external_lookup = sequence.prefix_lookup = None
        sequence.num_computed_tokens = hit
        if sequence.num_cached_tokens is None:
            num_local_tokens = external.num_local_tokens if self._prefix_caching else 0
            sequence.num_cached_tokens = hit
            sequence.num_external_tokens = max(
                0, min(hit, external.max_hit_tokens) - num_local_tokens
            )
        self._plan_snapshots(sequence, [lookup.num_shared_tokens, external.num_shared_tokens])

    def adopt(
        self, sequence: Sequence, num_tokens: int, tables: dict[int, BlockTable], state_slot: int
    ) -> bool:
        """Start a waiting sequence from where another worker left it. False if it cannot."""
        has_slot = len(self.running) < self.max_num_seqs
        if not (has_slot and all(each.can_adopt(num_tokens, tables) for each in self.managers)):
            return False
        self._start_running(sequence)
        for manager in self.managers:
            manager.adopt(sequence, num_tokens, tables, state_slot)
        sequence.num_computed_tokens = num_tokens
        self.confirm(sequence)
        self._plan_snapshots(sequence, [])
        return True

    def confirm(self, sequence: Sequence) -> None:
        """Count a sequence's computed tokens as confirmed, now that their steps have completed."""
        if not sequence.num_computed_tokens:  # It has finished, or has been preempted.
            return
        for manager in self.managers:
            if not manager.confirm(sequence):
                return
        sequence.num_confirmed_tokens = sequence.num_computed_tokens

    def pause(self, sequence: Sequence) -> None:
        """Make a running sequence wait, and let it keep its blocks."""
        self._stop_running(sequence)
        self.paused[sequence] = None

    def resume(self, sequence: Sequence) -> None:
        del self.paused[sequence]
        self._start_running(sequence)

    def preempt(self, sequence: Sequence) -> None:
        """Free the blocks of a running or paused sequence, and make it wait.

        It keeps its tokens, and recomputing them gives the same bits.
        """
        if sequence not in self.paused:
            self._stop_running(sequence)
        self._free_blocks(sequence)
        self.num_preemptions += 1
        self.preempted_ids.append(sequence.request_id)
        self.restarted_ids.append(sequence.request_id)

    def restart_long(self, threshold: int) -> None:
        """Have the running sequences that have grown past this length computed again, as long."""
        for sequence in list(self.running):
            has_crossed = len(sequence.token_ids) > threshold and not sequence.is_long
            if has_crossed and not sequence.in_flight:
                self._stop_running(sequence)
                self._free_blocks(sequence)
                sequence.mark_long()

    def remove(self, sequence: Sequence) -> None:
        """Forget a finished sequence, and free any blocks that it holds."""
        if sequence in self.paused:
            self._free_blocks(sequence)
        elif sequence in self.queue.group_of(sequence).running:
            self.running.remove(sequence)
            self._free_blocks(sequence)
        self.queue.remove(sequence)
        self.prompt_logprobs.unsent.pop(sequence, None)
        if sequence is self._without_victim:
            self._without_victim = None

    def grow_running(self) -> bool:
        """Give the running sequences blocks for their new tokens, preempting others if need be.

        Returns False if the sequence to preempt is in flight, so that scheduling must wait.
        """
        for sequence in list(self.running):
            if sequence.in_flight:
                continue
            for manager in self.managers:
                while sequence not in self.queue and not manager.grow(sequence):
                    victim = self.first_paused() or self._least_urgent()
                    if victim.in_flight:
                        return False
                    self.preempt(victim)
        return True

    def preempt_for_priority(self) -> None:
        """Preempt less urgent sequences until a more urgent one that waits has room."""
        while (head := self.queue.peek()) and self.running:
            if head.sort_key[0] >= self.running[-1].sort_key[0]:
                return
            victim = self._least_urgent()
            if len(self.running) < self.max_num_seqs:
                if head in self.paused or self.fits(self.prefix_cache.estimate(head)):
                    return
                if self.fits(self.prefix_cache.look_up(head)):
                    return
                victim = self.first_paused() or victim
            if victim.in_flight:
                return
            self.preempt(victim)

    def first_paused(self) -> Sequence | None:
        return next(iter(self.paused), None)

    def find_slot_victim(self, head: Sequence) -> Sequence | None:
        """A sequence to pause, so that `head` can have its batch slot.

        A request gives up a slot only if it is left with no fewer than the one that takes it.
        """
        group = self.queue.group_of(head)
        largest = self.queue.largest_group(group.priority, more_than=group.num_active + 1)
        return _choose_victim(largest) if largest else None

    def find_block_victim(self, head: Sequence, lookup: PrefixLookup) -> Sequence | None:
        """A sequence to preempt, so that `head` can have its blocks.

        Only a request's first sequence takes blocks, and only from a parallel request whose extra
        sequences hold as many as it needs.
        """
        group = self.queue.group_of(head)
        if group.num_active or head is self._without_victim:
            return None
        others = [
            other
            for other in self.queue.running_parallel
            if other.priority >= group.priority and len(other.running) > 1
        ]
        for other in sorted(others, key=lambda g: (g.priority, len(g.running)), reverse=True):
            if self._would_make_room(other.extra_running, lookup):
                return _choose_victim(other)
        if others:
            # The search reads all their blocks, which is too slow to repeat at every step.
            self._without_victim = head
        return None

    def fits(self, lookup: PrefixLookup) -> bool:
        """Whether every KV cache group has room to admit the sequence that was looked up."""
        needs = zip(self.managers, lookup.blocks_needed, strict=True)
        return all(manager.has_room(needed, len(self.running)) for manager, needed in needs)

    def needs_external_lookup(self, sequence: Sequence) -> bool:
        """Whether the KV store should be asked for a sequence's blocks before it is admitted."""
        return (
            self.loads_from_store
            and not sequence.external_lookup
            and sequence not in self.paused
            and sequence.max_cache_hit >= self._block_size
        )

    def is_snapshot_coming(self, head: Sequence, position: int) -> bool:
        """Whether a running sequence will leave a snapshot at this position of `head`'s prefix."""
        index = position // self._block_size - 1
        return any(
            other.block_hash(index, self._block_size) == head.block_hash(index, self._block_size)
            for other in self.running
            if other.num_computed_tokens < position and position in other.snapshot_positions
        )

    def check_invariants(self) -> None:
        assert len(self.running) <= self.max_num_seqs
        self.prompt_logprobs.check_invariants()
        assert all(sequence in self.queue for sequence in self.paused)
        assert all(sequence in self.queue.group_of(sequence).running for sequence in self.running)
        for manager in self.managers:
            held = chain.from_iterable(map(manager.held_blocks, (*self.running, *self.paused)))
            manager.pool.check_invariants(Counter(held))

    def _plan_snapshots(self, sequence: Sequence, shared_lengths: list[int]) -> None:
        """Choose where to keep a state: after the prefixes that others share, and the prompt."""
        if self._prefix_caching or self._has_store:
            ends = [*shared_lengths, len(sequence.token_ids) - GENERATION_PROMPT_TOKENS]
            positions = {self.prefix_cache.last_boundary(sequence, end) for end in ends}
            sequence.snapshot_positions = tuple(positions - {0})

    def _would_make_room(self, victims: list[Sequence], lookup: PrefixLookup) -> bool:
        for manager, needed in zip(self.managers, lookup.blocks_needed, strict=True):
            if not manager.has_room(needed, len(self.running)):
                held = chain.from_iterable(map(manager.held_blocks, victims))
                if not manager.pool.would_free(held, needed):
                    return False
        return True

    def _least_urgent(self) -> Sequence:
        """Within a priority, a request's extra sequences go before any request's only one."""
        last = self.running[-1]
        group = self.queue.largest_group(last.sort_key[0], more_than=1)
        return group.running[-1] if group else last

    def _start_running(self, sequence: Sequence) -> None:
        self.queue.mark_running(sequence)
        insort(self.running, sequence)
        if sequence is self._without_victim:
            self._without_victim = None

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.queue.put_back(sequence)
        self.suspended_ids.append(sequence.request_id)

    def _free_blocks(self, sequence: Sequence) -> None:
        self.paused.pop(sequence, None)
        for manager in self.managers:
            manager.pool.free_blocks(list(manager.held_blocks(sequence)))
        sequence.block_tables = {}
        sequence.state_slots = None
        sequence.num_computed_tokens = sequence.num_confirmed_tokens = 0


def _choose_victim(group: SequenceGroup) -> Sequence | None:
    """The request's newest sequence that is not in flight. Its oldest always keeps running."""
    return next((sequence for sequence in group.extra_running if not sequence.in_flight), None)
