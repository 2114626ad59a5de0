"""Planning steps.

There is no prefill or decode phase, only tokens known and tokens computed. A new prompt, the next
token of a stream, and a sequence that was preempted or replayed are the same case.
"""

import heapq
import itertools
from bisect import insort
from collections import Counter
from typing import NamedTuple

from stoker.config import CacheConfig, SchedulerConfig
from stoker.scheduler.budget import Budget, Pace
from stoker.scheduler.pool import BlockPool
from stoker.scheduler.sequence import Sequence


class Span(NamedTuple):
    sequence: Sequence
    start: int
    stop: int


class Scheduler:
    """Any one sequence must fit the pool alone. The most urgent then always advances."""

    def __init__(
        self,
        config: SchedulerConfig,
        cache: CacheConfig,
        *,
        blocks: int,
        step_tokens: int,
        pace: Pace | None = None,
    ) -> None:
        self.pool = BlockPool(blocks)
        self.preemptions = 0
        self._config, self._block_size = config, cache.block_size
        self._caching = cache.prefix_caching
        self._step_tokens, self._pace = step_tokens, pace
        self._arrivals = itertools.count()
        self._running: list[Sequence] = []  # The most urgent first.
        self._waiting: set[Sequence] = set()
        self._queue: list[Sequence] = []  # A heap of the waiting, and of some that have left.

    def __len__(self) -> int:
        return len(self._running) + len(self._waiting)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def usage(self) -> float:
        return 1 - self.pool.available / self.pool.size

    def add(self, sequence: Sequence) -> None:
        priority = sequence.priority if self._config.policy == "priority" else 0
        sequence.order = (priority, next(self._arrivals))
        self._enqueue(sequence)

    def remove(self, sequence: Sequence, *, sound: bool = True) -> None:
        """The one way out, however a sequence ends. What an unsound one computed is not reused."""
        if sequence in self._waiting:
            self._waiting.remove(sequence)
            if len(self._queue) > 2 * len(self._waiting):
                self._queue = sorted(self._waiting)
            return
        if not sound:
            for block in sequence.blocks:
                self.pool.withdraw(block)
        self._running.remove(sequence)
        self._release(sequence)
        if not self._running and (leaked := self.pool.size - self.pool.available):
            raise RuntimeError(f"{leaked} blocks are held, and nothing is running.")

    def plan(self) -> list[Span]:
        self._grow_running()
        self._make_way()
        streaming = [sequence for sequence in self._running if sequence.pending == 1]
        budget = Budget(self._step_tokens, self._pace, bool(streaming))
        spans: list[Span] = []
        # Streams go first, so that a long prompt only ever takes what they leave.
        for sequence in streaming + [s for s in self._running if s.pending > 1]:
            if count := budget.grant(sequence.computed, self._chunk(sequence, sequence.computed)):
                spans.append(Span(sequence, sequence.computed, sequence.computed + count))
        self._admit(budget, spans)
        return spans

    def reserve(self, sequence: Sequence, guesses: int) -> int:
        """Find blocks for tokens that may follow, without preempting. Returns how many fit."""
        size, known = self._block_size, len(sequence.tokens)
        guesses = min(guesses, (len(sequence.blocks) + self.pool.available) * size - known)
        while len(sequence.blocks) * size < known + guesses:
            sequence.blocks.append(self.pool.allocate())
        return guesses

    def commit(self, spans: list[Span], seconds: float) -> None:
        """The step has run: its tokens are computed, and its full blocks may be shared."""
        for span in spans:
            for index, key in self._completed_by(span):
                self.pool.publish(span.sequence.blocks[index], key)
            span.sequence.computed = span.stop
        if self._pace:
            work = sum(self._pace.work(start, stop - start) for _, start, stop in spans)
            self._pace.observe(sum(stop - start for _, start, stop in spans), work, seconds)

    def audit(self) -> None:
        assert not any(sequence.blocks for sequence in self._waiting)
        self.pool.audit(Counter(b for sequence in self._running for b in sequence.blocks))

    def _grow_running(self) -> None:
        # The loop ends early as the least urgent are preempted from the end of the list.
        for sequence in self._running:
            while self._lacks(sequence) > self.pool.available:
                if self._preempt_last() is sequence:
                    return
            self._fill(sequence)

    def _make_way(self) -> None:
        """Under the priority policy, a more urgent arrival does not wait for room."""
        while (head := self._head()) and self._running:
            if head.order[0] >= self._running[-1].order[0] or self._fits(head, self._hits(head)):
                return
            self._preempt_last()

    def _admit(self, budget: Budget, spans: list[Span]) -> None:
        coming: set[bytes] = set()
        counted = 0
        while not budget.spent and (head := self._head()):
            coming.update(key for span in spans[counted:] for _, key in self._completed_by(span))
            counted = len(spans)
            hits = self._hits(head)
            start = len(hits) * self._block_size
            # Requests that share a prompt wait one step for its blocks, and compute them once.
            shared = start + self._block_size <= head.reusable and self._caching
            if shared and head.key(len(hits), self._block_size) in coming:
                return
            count = self._fits(head, hits) and budget.grant(start, self._chunk(head, start))
            if not count:
                return
            self._waiting.remove(heapq.heappop(self._queue))
            insort(self._running, head)
            for block in hits:
                self.pool.hold(block)
            head.blocks.extend(hits)
            self._fill(head)
            head.computed = start
            head.cached = start if head.cached is None else head.cached
            spans.append(Span(head, start, start + count))

    def _head(self) -> Sequence | None:
        while self._queue and self._queue[0] not in self._waiting:
            heapq.heappop(self._queue)
        return self._queue[0] if self._queue else None

    def _hits(self, sequence: Sequence) -> list[int]:
        hits = []
        for index in range(sequence.reusable // self._block_size if self._caching else 0):
            block = self.pool.find(sequence.key(index, self._block_size))
            if block is None:
                break
            hits.append(block)
        return hits

    def _fits(self, sequence: Sequence, hits: list[int]) -> bool:
        """With room for all its known tokens, and a block more for each that is running."""
        needed = self._lacks(sequence) - sum(map(self.pool.is_held, hits)) + len(self._running)
        return len(self._running) < self._config.max_seqs and needed <= self.pool.available

    def _chunk(self, sequence: Sequence, start: int) -> int:
        wanted, cap = len(sequence.tokens) - start, self._config.long_prefill_threshold
        return min(wanted, cap) if cap and len(self) > 1 else wanted

    def _completed_by(self, span: Span) -> list[tuple[int, bytes]]:
        size = self._block_size
        indices = range(span.start // size, span.stop // size) if self._caching else ()
        return [(index, span.sequence.key(index, size)) for index in indices]

    def _lacks(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._block_size) - len(sequence.blocks)

    def _fill(self, sequence: Sequence) -> None:
        for _ in range(self._lacks(sequence)):
            sequence.blocks.append(self.pool.allocate())

    def _preempt_last(self) -> Sequence:
        # Its tokens survive, and computing them again gives the same bits.
        sequence = self._running.pop()
        self._release(sequence)
        self._enqueue(sequence)
        self.preemptions += 1
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        del sequence.blocks[:]
        sequence.computed = 0

    def _enqueue(self, sequence: Sequence) -> None:
        self._waiting.add(sequence)
        heapq.heappush(self._queue, sequence)
