"""Planning steps.

There is no prefill or decode phase, only tokens known and tokens computed. A new prompt, the next
token of a stream, and a sequence that was preempted or replayed are the same case.
"""

import heapq
import itertools
from bisect import insort
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from stoker.config import CacheConfig, SchedulerConfig, StoreConfig
from stoker.messages import PoolPlan
from stoker.scheduler.budget import Budget, Pace
from stoker.scheduler.caches import Cache, Pages, States
from stoker.scheduler.sequence import Sequence, Sought, Span

# A prompt ends with the opening of a reply, which the next turn's template may spell differently.
OPENING_TOKENS = 8


class Gap(NamedTuple):
    """What the store might supply of a sequence, in blocks."""

    sequence: Sequence
    start: int  # The first that the first pool lacks.
    ends: list[int]  # Where a longer hit may end.


class Scheduler:
    """Any one sequence must fit the pools alone. The most urgent then always advances.

    With `whole_pictures`, a picture's tokens see each other, so no chunk or hit ends inside one.
    Up to `depth` steps may have begun and not be committed. A sequence is in one at most.
    With a store that is read, a sequence steps aside before its admission, from `seek` to
    `resume`. It holds nothing meanwhile: what arrives is cached like any other block.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        cache: CacheConfig,
        *,
        pools: Iterable[PoolPlan],
        step_tokens: int,
        pace: Pace | None = None,
        whole_pictures: bool = False,
        depth: int = 1,
        store: StoreConfig | None = None,
    ) -> None:
        self.preemptions = 0
        self.running: list[Sequence] = []  # The most urgent first.
        self._config, self._block_size = config, cache.block_size
        self._caching, self._whole_pictures = cache.prefix_caching, whole_pictures
        self._stored = store is not None
        self._seeking, storing = bool(store and store.loads), bool(store and store.saves)
        self.caches: list[Cache] = [
            (States if pool.recurrent else Pages)(
                number, pool, cache.block_size, self._caching, storing
            )
            for number, pool in enumerate(pools)
        ]
        self.step_tokens, self._pace, self._depth = step_tokens, pace, depth
        self._arrivals = itertools.count()
        self._flying: list[Span] = []
        self._waiting: set[Sequence] = set()
        self._queue: list[Sequence] = []  # A heap of the waiting, and of some that have left.
        self._aside: set[Sequence] = set()
        self._sized_up: set[Sequence] = set()  # And not yet admitted: they count on what is there.

    def __len__(self) -> int:
        return len(self.running) + len(self._waiting) + len(self._aside)

    @property
    def usage(self) -> float:
        """The share that is held of the fullest pool."""
        return max(1 - cache.pool.available / cache.pool.size for cache in self.caches)

    @property
    def is_awaiting(self) -> bool:
        """Whether a picture or the store is what keeps a sequence from advancing."""
        head = self._head()
        pictures = any(sequence.awaited(sequence.computed) for sequence in self.running)
        return bool(pictures or self._aside or (head and self._may_gain(head)))

    def add(self, sequence: Sequence) -> None:
        priority = sequence.priority if self._config.policy == "priority" else 0
        sequence.order = (priority, next(self._arrivals))
        self._enqueue(sequence)

    def remove(self, sequence: Sequence, *, sound: bool = True) -> None:
        """The one way out, however a sequence ends. What an unsound one computed is not reused."""
        self._sized_up.discard(sequence)
        self._ground([sequence] * sequence.flying)
        for cache, key in itertools.product(self.caches, self._unwanted(sequence, sound)):
            cache.pool.forget(key)
            if not sound:
                cache.finished.pop(key, None)
        if sequence in self._aside:
            self._aside.remove(sequence)
            return
        if sequence in self._waiting:
            self._waiting.remove(sequence)
            if len(self._queue) > 2 * len(self._waiting):
                self._queue = sorted(self._waiting)
            return
        self.running.remove(sequence)
        self._release(sequence)
        if not self.running and self.usage:
            raise RuntimeError("Part of the cache is held, and nothing is running.")

    def seek(self) -> list[Gap]:
        """Set aside those that there is room to admit, so that what is loaded is not evicted."""
        gaps, passed = list[Gap](), list[Sequence]()
        seats = self._config.max_seqs - len(self.running) - len(self._aside)
        room = [cache.pool.available for cache in self.caches]
        for other in self._aside:
            room = _less(room, other)
        while self._seeking and seats > len(gaps) + len(passed) and (head := self._head()):
            gap = None if head.sought else self._size_up(head)
            if min(room := _less(room, head)) < 0:
                head.sought = None if gap else head.sought
                break
            heapq.heappop(self._queue)
            if gap:
                self._waiting.remove(head)
                self._aside.add(head)
                self._refresh(head, gap.start * self._block_size)
                gaps.append(gap)
            else:
                passed.append(head)
        for sequence in passed:
            heapq.heappush(self._queue, sequence)
        return gaps

    def place(self, pool: int, keys: list[bytes]) -> dict[int, int]:
        """Units for those that the pool lacks, by index. Fill them before the next plan."""
        units, blocks = {}, self.caches[pool].pool
        for index, key in enumerate(keys):
            if blocks.available and blocks.find(key) is None:
                units[index] = blocks.allocate()
                blocks.publish(units[index], key)
        blocks.release(list(units.values()))
        return units

    def resume(self, sequence: Sequence, shared: int = 0, *, again: bool = False) -> None:
        assert sequence.sought
        self._aside.remove(sequence)
        sequence.sought = None if again else sequence.sought._replace(shared=shared)
        self._refresh(sequence, self._hit(sequence)[1])
        self._enqueue(sequence)

    def plan(self) -> list[Span]:
        """Empty only if all that could advance awaits something, or a step in flight."""
        if not self._grow_running():
            return []
        self._make_way()
        ready = [sequence for sequence in self.running if not sequence.flying]
        budget = Budget(self.step_tokens, self._pace, any(s.pending == 1 for s in self.running))
        # Steps of equal size keep all the stages of a pipeline busy.
        most = -(-min(len(self), self._config.max_seqs) // self._depth)
        spans: list[Span] = []
        # Streams go first, so that a long prompt only ever takes what they leave.
        for sequence in sorted(ready, key=lambda s: s.pending > 1):
            if len(spans) < most:
                spans += self._span(sequence, budget)
        self._admit(budget, spans, most)
        return spans

    def begin(self, spans: list[Span]) -> None:
        """These spans of the plan, or their starts, run now and will be committed."""
        for span in spans:
            span.sequence.flying = True
        for cache, span in itertools.product(self.caches, spans):
            cache.begin(span)
        self._flying += spans

    def reserve(self, sequence: Sequence, guesses: int) -> int:
        """Find room for tokens that may follow, without preempting. Returns how many fit."""
        guesses = min(guesses, *(cache.room_for_guesses(sequence) for cache in self.caches))
        for cache in self.caches:
            cache.prepare_guesses(sequence, guesses)
        return guesses

    def commit(self, spans: list[Span]) -> None:
        """The step has run, or will before any other: its full blocks may be shared."""
        for span in spans:
            for cache in self.caches:
                cache.commit(span)
            span.sequence.computed = span.stop
        self._ground([span.sequence for span in spans])

    def retreat(self, spans: list[Span]) -> None:
        """The step broke off. Keys can be written again, but a state may be half advanced."""
        self._ground([span.sequence for span in spans])
        for span in spans:
            if span.sequence.slots:
                self._preempt(span.sequence)

    def timed(self, spans: list[Span], seconds: float) -> None:
        if self._pace:
            work = sum(self._pace.work(start, stop - start) for _, start, stop in spans)
            self._pace.observe(sum(stop - start for _, start, stop in spans), work, seconds)

    def audit(self) -> None:
        assert not any(sequence.tables or sequence.slots for sequence in self._waiting)
        for cache in self.caches:
            cache.pool.audit(Counter(b for s in self.running for b in cache.held(s)))

    def _ground(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.flying = False
        if sequences:
            self._flying = [span for span in self._flying if span.sequence.flying]

    def _grow_running(self) -> bool:
        """False if room must be taken from a sequence that is in flight."""
        # The loop ends early as the least urgent are preempted from the end of the list.
        for sequence in self.running:
            for cache in () if sequence.flying else self.caches:
                while not cache.grow(sequence):
                    if self.running[-1].flying:
                        return False
                    if self._preempt(self.running[-1]) is sequence:
                        return True
        return True

    def _make_way(self) -> None:
        """Under the priority policy, a more urgent arrival does not wait for room."""
        while (head := self._head()) and self.running and not self.running[-1].flying:
            if head.order[0] >= self.running[-1].order[0] or self._fits(head, self._hit(head)[0]):
                return
            self._preempt(self.running[-1])

    def _span(self, sequence: Sequence, budget: Budget) -> list[Span]:
        start, cap = sequence.computed, self._config.long_prefill_threshold
        limit = len(sequence.tokens)
        if limit > start + 1:
            limit = min(limit, *(cache.reach(sequence) for cache in self.caches))
            if picture := sequence.awaited(start):
                limit = min(limit, max(start, picture.start))
        wanted = min(limit - start, cap) if cap and len(self) > 1 else limit - start
        stop = start + budget.offer(start, wanted)
        for picture in sequence.pictures_in(stop, stop) if self._whole_pictures else ():
            if picture.start > start:
                stop = picture.start
            elif picture.stop - start <= budget.tokens:
                stop = picture.stop
            else:
                stop, budget.tokens = start, 0  # Or new arrivals could keep it out for ever.
        if stop == start:
            return []
        span = Span(sequence, start, stop)
        budget.take(start, stop - start, prompt=sequence.pending > 1)
        for cache in self.caches:
            cache.claim(span)
        return [span]

    def _admit(self, budget: Budget, spans: list[Span], most: int) -> None:
        coming: set[bytes] = set()
        uncounted, size = self._flying + spans, self._block_size
        while budget.tokens and len(spans) < most and (head := self._head()):
            if self._may_gain(head):
                return
            for sequence, start, stop in uncounted if self._caching else ():
                coming.update(sequence.key(b, size) for b in range(start // size, stop // size))
            hit, shared = self._hit(head)
            # Requests that share a prompt wait for it, and compute it once.
            if (
                coming
                and shared + size <= head.reusable
                and head.key(shared // size, size) in coming
            ):
                return
            if hit < shared and self._is_promised(head, shared):
                return
            if not (self._fits(head, hit) and budget.offer(hit, len(head.tokens) - hit)):
                return
            self._waiting.remove(heapq.heappop(self._queue))
            self._sized_up.discard(head)
            insort(self.running, head)
            for cache in self.caches:
                cache.attach(head, hit)
            head.computed = hit
            sought, head.sought = head.sought or Sought(hit, []), None
            if head.cached is None:
                head.cached, head.loaded = hit, max(0, hit - sought.had * self._caching)
            end = self._boundary(head, len(head.tokens) - OPENING_TOKENS)
            forks = {shared, self._boundary(head, sought.shared), end} - {0}
            head.forks = tuple(forks) if self._caching or self._stored else ()
            uncounted = self._span(head, budget)
            spans += uncounted

    def _head(self) -> Sequence | None:
        while self._queue and self._queue[0] not in self._waiting:
            heapq.heappop(self._queue)
        return self._queue[0] if self._queue else None

    def _may_gain(self, sequence: Sequence) -> bool:
        return self._seeking and not sequence.sought and sequence.reusable >= self._block_size

    def _size_up(self, sequence: Sequence) -> Gap | None:
        (hit, shared), size = self._hit(sequence), self._block_size
        self._sized_up.add(sequence)
        sequence.sought = Sought(hit, [cache.need(sequence, hit) for cache in self.caches])
        ends = range(hit + size, sequence.reusable + 1, size)
        whole = [end // size for end in ends if self._boundary(sequence, end) == end]
        return Gap(sequence, shared // size, whole) if whole else None

    def _unwanted(self, sequence: Sequence, sound: bool) -> list[bytes]:
        """Without prefix caching, what was loaded goes with the last that it was loaded for."""
        if sound and self._caching:
            return []
        keys, kept = sequence.keys, 0
        for other in self._sized_up if sound else ():
            while other.keys[kept : kept + 1] == keys[kept : kept + 1] != []:
                kept += 1
        return keys[kept:]

    def _refresh(self, sequence: Sequence, tokens: int) -> None:
        pool = self.caches[0].pool
        for key in reversed(sequence.keys[: tokens // self._block_size]):
            if (unit := pool.find(key)) is not None:
                pool.refresh(unit)

    def _hit(self, sequence: Sequence) -> tuple[int, int]:
        """The longest prefix that every pool can supply, and the longest that the first can."""
        if not (self._caching or self._seeking):
            return 0, 0
        shared = self._agree(sequence, sequence.reusable, self.caches[:1])
        return self._agree(sequence, shared, self.caches) if self.caches[1:] else shared, shared

    def _agree(self, sequence: Sequence, hit: int, caches: list[Cache]) -> int:
        while True:
            before = hit = self._boundary(sequence, hit)
            for cache in caches:
                hit = cache.longest_hit(sequence, hit)
            if hit == before or (not caches[1:] and hit == self._boundary(sequence, hit)):
                return hit

    def _boundary(self, sequence: Sequence, limit: int) -> int:
        """The last place up to `limit` where a hit may end."""
        limit = max(0, limit - limit % self._block_size)
        while self._whole_pictures and (cut := next(sequence.pictures_in(limit, limit), None)):
            limit = cut.start - cut.start % self._block_size
        return limit

    def _is_promised(self, head: Sequence, fork: int) -> bool:
        """Whether a running sequence is on its way to leave the rest of this hit in the cache."""
        block = fork // self._block_size - 1
        return any(
            other.key(block, self._block_size) == head.key(block, self._block_size)
            for other in self.running
            if other.computed < fork and fork in other.forks
        )

    def _fits(self, sequence: Sequence, hit: int) -> bool:
        running = len(self.running)
        return running < self._config.max_seqs and all(
            cache.has_room(sequence, hit, running) for cache in self.caches
        )

    def _preempt(self, sequence: Sequence) -> Sequence:
        # Its tokens survive, and computing them again gives the same bits.
        self.running.remove(sequence)
        self._release(sequence)
        self._enqueue(sequence)
        self.preemptions += 1
        return sequence

    def _release(self, sequence: Sequence) -> None:
        for cache in self.caches:
            cache.pool.release(list(cache.held(sequence)))
        sequence.tables, sequence.slots, sequence.computed = {}, None, 0

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)
        heapq.heappush(self._queue, sequence)


def _less(room: list[int], sequence: Sequence) -> list[int]:
    assert sequence.sought
    return [units - need for units, need in zip(room, sequence.sought.needs, strict=True)]
