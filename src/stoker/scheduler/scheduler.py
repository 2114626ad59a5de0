"""Planning steps.

There is no prefill or decode phase, only tokens known and tokens computed. A new prompt, the next
token of a stream, and a sequence that was preempted or replayed are the same case.
"""

import itertools
from bisect import bisect_left
from collections.abc import Iterable
from typing import NamedTuple

from stoker.config import CacheConfig, SchedulerConfig, StoreConfig
from stoker.messages import PoolPlan
from stoker.scheduler.batch import Batch
from stoker.scheduler.budget import Budget, Pace
from stoker.scheduler.caches import Cache, Pages, States
from stoker.scheduler.planner import Planner
from stoker.scheduler.sequence import Lookup, Sequence, Sought, Span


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
        self._config, self._block_size = config, cache.block_size
        self._caching = cache.prefix_caching
        self._seeking, storing = bool(store and store.loads), bool(store and store.saves)
        self.caches: list[Cache] = [
            (States if pool.recurrent else Pages)(
                number, pool, cache.block_size, self._caching, storing
            )
            for number, pool in enumerate(pools)
        ]
        self.step_tokens, self._pace, self._depth = step_tokens, pace, depth
        self._batch = batch = Batch(
            self.caches,
            cache,
            config.max_seqs,
            whole_pictures=whole_pictures,
            stored=store is not None,
            seeking=self._seeking,
        )
        self.running, self._queue, self._prefixes = batch.running, batch.queue, batch.prefixes
        self._planner = Planner(batch, config, cache, whole_pictures=whole_pictures)
        self._flying: list[Span] = []
        self._aside: set[Sequence] = set()

    def __len__(self) -> int:
        return len(self.running) + len(self._queue) + len(self._aside)

    @property
    def usage(self) -> float:
        """The share that is held of the fullest pool."""
        return max(1 - cache.pool.available / cache.pool.size for cache in self.caches)

    @property
    def is_awaiting(self) -> bool:
        """Whether a picture or the store is what keeps a sequence from advancing."""
        head = self._queue.head()
        pictures = any(sequence.awaited(sequence.computed) for sequence in self.running)
        return bool(pictures or self._aside or (head and self._batch.may_gain(head)))

    @property
    def due(self) -> list[Sequence]:
        """Those that should be advancing: the running ones, or with none, the next to admit."""
        head = None if self.running or self._aside else self._queue.head()
        return [head] if head else self.running

    @property
    def passed_over(self) -> list[Sequence]:
        """Running sequences that the last plan left out only because others came first."""
        return self._planner.passed_over

    @property
    def preemptions(self) -> int:
        return self._batch.preemptions

    def take_preempted(self) -> list[int]:
        """The numbers of the sequences that were preempted since the last call."""
        numbers, self._batch.preempted = self._batch.preempted, []
        return numbers

    def add(self, sequence: Sequence) -> None:
        self._queue.add(sequence, sequence.priority if self._config.policy == "priority" else 0)

    def remove(self, sequence: Sequence, *, sound: bool = True) -> None:
        """The one way out, however a sequence ends. What an unsound one computed is not reused."""
        self._batch.sized_up.discard(sequence)
        self._ground([sequence] * sequence.flying)
        for cache, key in itertools.product(self.caches, self._unwanted(sequence, sound)):
            cache.pool.forget(key)
            if not sound:
                cache.finished.pop(key, None)
        self._aside.discard(sequence)
        self._batch.remove(sequence)
        if not (self.running or self._batch.paused) and self.usage:
            raise RuntimeError("Part of the cache is held, and nothing is running.")

    def seek(self) -> list[Gap]:
        """Set aside those that there is room to admit, so that what is loaded is not evicted."""
        gaps, passed, queue = list[Gap](), list[Sequence](), self._queue
        seats = self._config.max_seqs - len(self.running) - len(self._aside)
        # A request with nothing running may take one of these.
        spare = sum(len(group.running) - 1 for group in queue.parallel)
        room = [cache.pool.available for cache in self.caches]
        for other in self._aside:
            assert other.sought
            room = _less(room, other.sought.needs)
        while self._seeking and (head := queue.head()):
            if seats + (0 if queue.group(head).active else spare) <= len(gaps) + len(passed):
                break
            gap = None
            if head not in self._batch.paused:
                if not head.sought and (lookup := self._look_up_within(head, room)):
                    gap = self._size_up(head, lookup)
                if not head.sought or min(room := _less(room, head.sought.needs)) < 0:
                    break
            queue.take(head)
            if gap:
                self._aside.add(head)
                self._refresh(head, gap.start * self._block_size)
                gaps.append(gap)
            else:
                passed.append(head)
        for sequence in reversed(passed):
            queue.put_back(sequence)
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
        self._refresh(sequence, self._prefixes.look_up(sequence).shared)
        self._queue.put_back(sequence)

    def plan(self) -> list[Span]:
        """Empty only if all that could advance awaits something, or a step in flight."""
        if not self._batch.grow_running():
            return []
        self._queue.begin_step()
        self._batch.make_way()
        budget = Budget(self.step_tokens, self._pace, any(s.pending == 1 for s in self.running))
        # Steps of equal size keep all the stages of a pipeline busy.
        most = -(-min(len(self), self._config.max_seqs) // self._depth)
        return self._planner.plan(budget, most, self._flying, alone=len(self) == 1)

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
                self._batch.preempt(span.sequence)

    def timed(self, spans: list[Span], seconds: float) -> None:
        if self._pace:
            work = sum(self._pace.work(start, stop - start) for _, start, stop in spans)
            self._pace.observe(sum(stop - start for _, start, stop in spans), work, seconds)

    def audit(self) -> None:
        self._batch.audit()

    def _ground(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.flying = False
        if sequences:
            self._flying = [span for span in self._flying if span.sequence.flying]

    def _look_up_within(self, sequence: Sequence, room: list[int]) -> Lookup | None:
        """None if it needs more than `room`."""
        waited = sequence.lookup and self.running
        if waited and min(_less(room, self._prefixes.estimate(sequence).needs)) < 0:
            return None
        lookup = self._prefixes.look_up(sequence)
        return lookup if min(_less(room, lookup.needs)) >= 0 else None

    def _size_up(self, sequence: Sequence, lookup: Lookup) -> Gap | None:
        size = self._block_size
        self._batch.sized_up.add(sequence)
        sequence.sought = Sought(lookup.hit, lookup.needs)
        ends = range(lookup.hit + size, sequence.reusable + 1, size)
        whole = [end // size for end in ends if self._prefixes.boundary(sequence, end) == end]
        return Gap(sequence, lookup.shared // size, whole) if whole else None

    def _unwanted(self, sequence: Sequence, sound: bool) -> list[bytes]:
        """Without prefix caching, what was loaded goes with the last that it was loaded for."""
        if sound and self._caching:
            return []
        keys = sequence.keys
        others = self._batch.sized_up if sound else ()
        return keys[max((_common(keys, other.keys) for other in others), default=0) :]

    def _refresh(self, sequence: Sequence, tokens: int) -> None:
        pool = self.caches[0].pool
        for key in reversed(sequence.keys[: tokens // self._block_size]):
            if (unit := pool.find(key)) is not None:
                pool.refresh(unit)


def _common(keys: list[bytes], others: list[bytes]) -> int:
    """How many leading keys are equal. Each is a hash of all before it."""
    blocks = range(min(len(keys), len(others)))
    return bisect_left(blocks, True, key=lambda block: keys[block] != others[block])


def _less(room: list[int], needs: list[int]) -> list[int]:
    return [units - need for units, need in zip(room, needs, strict=True)]
