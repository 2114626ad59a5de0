"""The running batch: which sequences hold slots and blocks, and which give them up.

A sequence that gives its slot to another request is paused: it waits in the queue, but keeps its
blocks until they are needed. One that gives up its blocks is preempted, and later recomputed.
"""

from bisect import insort
from collections import Counter
from itertools import chain

from stoker.config import CacheConfig
from stoker.scheduler.caches import Cache
from stoker.scheduler.prefixes import Prefixes
from stoker.scheduler.queue import Group, Queue
from stoker.scheduler.sequence import Lookup, Sequence, Sought

# A prompt ends with the opening of a reply, which the next turn's template may spell differently.
OPENING_TOKENS = 8


class Batch:
    def __init__(
        self,
        caches: list[Cache],
        cache: CacheConfig,
        max_seqs: int,
        *,
        whole_pictures: bool,
        stored: bool,
        seeking: bool,
    ) -> None:
        """`stored`: there is a KV store. `seeking`: it is read."""
        self.caches, self.queue = caches, Queue()
        self.running: list[Sequence] = []  # The most urgent first.
        self.paused: dict[Sequence, None] = {}  # The earliest first.
        self.sized_up: set[Sequence] = set()  # For the store, and not yet admitted.
        self.preemptions = 0
        self.preempted: list[int] = []  # By number, until the scheduler hands them on.
        self._block_size, self._caching = cache.block_size, cache.prefix_caching
        self._max_seqs, self._stored, self._seeking = max_seqs, stored, seeking
        self.prefixes = Prefixes(
            caches,
            cache.block_size,
            enabled=cache.prefix_caching or seeking,
            whole_pictures=whole_pictures,
        )
        self._refused: Sequence | None = None  # It can take no blocks from other requests.

    def admit(self, sequence: Sequence, lookup: Lookup) -> None:
        self._run(sequence)
        self.sized_up.discard(sequence)
        hit, boundary = lookup.hit, self.prefixes.boundary
        for cache in self.caches:
            cache.attach(sequence, hit)
        sought = sequence.sought or Sought(hit, [])
        sequence.computed, sequence.sought, sequence.lookup = hit, None, None
        if sequence.cached is None:
            sequence.cached = hit
            sequence.loaded = max(0, hit - sought.had) if self._caching else hit
        end = boundary(sequence, len(sequence.tokens) - OPENING_TOKENS)
        forks = {lookup.shared, boundary(sequence, sought.shared), end} - {0}
        sequence.forks = tuple(forks) if self._caching or self._stored else ()

    def pause(self, sequence: Sequence) -> None:
        self._stop(sequence)
        self.paused[sequence] = None

    def resume(self, sequence: Sequence) -> None:
        del self.paused[sequence]
        self._run(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.paused:
            self._release(sequence)
        elif sequence in self.queue.group(sequence).running:
            self.running.remove(sequence)
            self._release(sequence)
        self.queue.remove(sequence)
        if sequence is self._refused:
            self._refused = None

    def grow_running(self) -> bool:
        """False if room must be taken from a sequence that is in flight."""
        for sequence in list(self.running):
            for cache in () if sequence.flying else self.caches:
                while sequence not in self.queue and not cache.grow(sequence):
                    victim = next(iter(self.paused), None) or self._least_urgent()
                    if victim.flying:
                        return False
                    self.preempt(victim)
        return True

    def make_way(self) -> None:
        """Under the priority policy, a more urgent arrival does not wait for room."""
        while (head := self.queue.head()) and self.running:
            if head.order[0] >= self.running[-1].order[0]:
                return
            victim = self._least_urgent()
            if len(self.running) < self._max_seqs:
                if head in self.paused or self.fits(self.prefixes.estimate(head)):
                    return
                if self.fits(self.prefixes.look_up(head)):
                    return
                victim = next(iter(self.paused), victim)
            if victim.flying:
                return
            self.preempt(victim)

    def slot_victim(self, head: Sequence) -> Sequence | None:
        """A request gives up a slot only if it is left with no fewer than the one that takes it."""
        group = self.queue.group(head)
        return _last_grounded(self.queue.largest(group.priority, more_than=group.active + 1))

    def block_victim(self, head: Sequence, lookup: Lookup) -> Sequence | None:
        """A request's first sequence takes blocks from one whose further sequences hold more."""
        group = self.queue.group(head)
        if group.active or head is self._refused:
            return None
        others = [g for g in self.queue.parallel if g.priority >= group.priority and g.running[1:]]
        for other in sorted(others, key=lambda g: (g.priority, len(g.running)), reverse=True):
            further = other.running[:0:-1]
            if all(
                cache.has_room(need, len(self.running))
                or cache.pool.would_free(chain.from_iterable(map(cache.held, further)), need)
                for cache, need in zip(self.caches, lookup.needs, strict=True)
            ):
                return _last_grounded(other)
        if others:
            self._refused = head  # That read all their blocks, which is too much for every step.
        return None

    def fits(self, lookup: Lookup) -> bool:
        needs = zip(self.caches, lookup.needs, strict=True)
        return all(cache.has_room(need, len(self.running)) for cache, need in needs)

    def preempt(self, sequence: Sequence) -> None:
        # Its tokens survive, and computing them again gives the same bits.
        if sequence not in self.paused:
            self._stop(sequence)
        self._release(sequence)
        self.preemptions += 1
        self.preempted.append(sequence.number)

    def may_gain(self, sequence: Sequence) -> bool:
        unsought = self._seeking and not sequence.sought and sequence not in self.paused
        return unsought and sequence.reusable >= self._block_size

    def is_promised(self, head: Sequence, fork: int) -> bool:
        """Whether a running sequence is on its way to leave the rest of this hit in the cache."""
        block = fork // self._block_size - 1
        return any(
            other.key(block, self._block_size) == head.key(block, self._block_size)
            for other in self.running
            if other.computed < fork and fork in other.forks
        )

    def audit(self) -> None:
        assert len(self.running) <= self._max_seqs
        assert all(sequence in self.queue for sequence in self.paused)
        assert all(sequence in self.queue.group(sequence).running for sequence in self.running)
        for cache in self.caches:
            held = (unit for each in (*self.running, *self.paused) for unit in cache.held(each))
            cache.pool.audit(Counter(held))

    def _run(self, sequence: Sequence) -> None:
        self.queue.start(sequence)
        insort(self.running, sequence)
        if sequence is self._refused:
            self._refused = None

    def _least_urgent(self) -> Sequence:
        """Within a priority, a request's further sequences go before any request's only one."""
        last = self.running[-1]
        group = self.queue.largest(last.order[0], more_than=1)
        return group.running[-1] if group else last

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.queue.put_back(sequence)
        sequence.stop_running()

    def _release(self, sequence: Sequence) -> None:
        self.paused.pop(sequence, None)
        for cache in self.caches:
            cache.pool.release(list(cache.held(sequence)))
        sequence.tables, sequence.slots, sequence.computed = {}, None, 0


def _last_grounded(group: Group | None) -> Sequence | None:
    """Its youngest sequence that is not in flight. Its oldest always runs on."""
    further = group.running[:0:-1] if group else ()
    return next((sequence for sequence in further if not sequence.flying), None)
