"""What goes into one step: streams, then prompts, then the sequences that can be admitted."""

from collections.abc import Container
from dataclasses import dataclass, field
from enum import Enum, auto

from stoker.config import CacheConfig, SchedulerConfig
from stoker.scheduler.batch import Batch
from stoker.scheduler.budget import MIN_CHUNK, Budget
from stoker.scheduler.queue import Group
from stoker.scheduler.sequence import Lookup, Sequence, Span

# This many choices of a running prompt may pass a request that waits for blocks. They need few of
# their own, and one at a time they would keep the prompt's blocks for that many times as long.
BACKFILL_CHOICES = 16


class _Wait(Enum):
    """Why a sequence is not admitted."""

    STEP = auto()  # No slot, or no budget.
    PREFIX = auto()  # Another sequence is computing it.
    BLOCKS = auto()
    STORE = auto()


@dataclass(slots=True)
class _Step:
    """A plan in the making."""

    budget: Budget
    most: int  # Spans.
    alone: bool  # There is one sequence in all.
    unhashed: list[Span]  # Being computed, and not yet in `coming`.
    spans: list[Span] = field(default_factory=list)
    coming: set[bytes] = field(default_factory=set)  # Keys of the blocks being computed.
    admitted: set[Sequence] = field(default_factory=set)
    reserved: bool = False  # What is left of the budget is kept for a whole picture.


class Planner:
    def __init__(
        self, batch: Batch, config: SchedulerConfig, cache: CacheConfig, *, whole_pictures: bool
    ) -> None:
        self.passed_over: list[Sequence] = []  # Running, but others took the last step's budget.
        self._batch, self._queue, self._prefixes = batch, batch.queue, batch.prefixes
        self._config, self._whole_pictures = config, whole_pictures
        self._block_size, self._caching = cache.block_size, cache.prefix_caching
        self._plans = 0
        self._parallel_first = False  # Whose prompts lead in the next step.

    def plan(self, budget: Budget, most: int, flying: list[Span], *, alone: bool) -> list[Span]:
        """At most `most` spans, beside those in flight."""
        self._plans += 1
        self.passed_over = []
        step, prompts = _Step(budget, most, alone, list(flying)), []
        # Streams go first, so that a long prompt only ever takes what they leave.
        for sequence in self._batch.running:
            if sequence.flying:
                continue
            if sequence.pending > 1:
                prompts.append(sequence)
            else:
                self._plan_span(sequence, step)
        self._plan_prompts(prompts, step)
        return step.spans

    def _plan_prompts(self, prompts: list[Sequence], step: _Step) -> None:
        """Single prompts go in order, then admissions, then the prompts of parallel requests.

        Those take turns, and lead in the next step if the others left them the smaller part.
        """
        groups = {sequence: self._queue.group(sequence) for sequence in prompts}
        parallel = {group for group in groups.values() if group.is_parallel}
        leading, size = self._parallel_first, self._block_size
        for sequence in prompts:
            # An admission that comes before it must not compute the same blocks.
            if groups[sequence] in parallel and sequence.pending >= size:
                step.unhashed.append(Span(sequence, sequence.computed, sequence.computed + size))

        def place(sequence: Sequence) -> tuple[int, bool, int]:
            group = groups[sequence]
            if group in parallel:
                return group.priority, not leading, group.prefilled_at
            return group.priority, leading, 0

        admitted_at, tokens, starved, reserved = None, 0, False, False
        for sequence in sorted(prompts, key=place):
            group = groups[sequence]
            if group not in parallel:
                self._plan_span(sequence, step)
                continue
            if not leading and admitted_at != group.priority:
                admitted_at = group.priority
                self._admit(step, but_for=parallel, priority=group.priority)
            if sequence in self._queue or sequence in step.admitted:  # It gave way meanwhile.
                continue
            was_reserved = step.reserved
            count = self._plan_span(sequence, step)
            tokens += count
            starved |= count < sequence.pending
            reserved |= step.reserved and not was_reserved
            if count:
                group.prefilled_at = self._plans
        self._parallel_first = reserved or (starved and 2 * tokens < step.budget.prefilled)
        self._admit(step)

    def _plan_span(self, sequence: Sequence, step: _Step) -> int:
        """Give a running sequence what it can have of the step. Returns how many tokens."""
        budget, start, cap = step.budget, sequence.computed, self._config.long_prefill_threshold
        limit = len(sequence.tokens)
        if limit > start + 1:
            limit = min(limit, *(cache.reach(sequence) for cache in self._batch.caches))
            if picture := sequence.awaited(start):
                limit = min(limit, max(start, picture.start))
        wanted = min(limit - start, cap) if cap and not step.alone else limit - start
        if wanted <= 0:
            return 0
        if step.reserved or len(step.spans) >= step.most:
            self.passed_over.append(sequence)
            return 0
        stop = start + budget.offer(start, wanted)
        for picture in sequence.pictures_in(stop, stop) if self._whole_pictures else ():
            if picture.start > start:
                stop = picture.start
            elif picture.stop - start <= budget.tokens:
                stop = picture.stop
            elif picture.stop - start > budget.size:
                return 0  # No step can hold it, so it is not waiting for its turn.
            else:
                stop, step.reserved = start, True  # Or new arrivals could keep it out for ever.
        if stop == start:
            self.passed_over.append(sequence)
            return 0
        span = Span(sequence, start, stop)
        budget.take(start, stop - start, prompt=sequence.pending > 1)
        for cache in self._batch.caches:
            cache.claim(span)
        step.spans.append(span)
        step.unhashed.append(span)
        return stop - start

    def _admit(
        self, step: _Step, but_for: Container[Group] = (), priority: int | None = None
    ) -> None:
        """Admit in the queue's order, down to `priority`, until one has to wait.

        A request with several sequences holds up nobody while it waits for its prefix.
        """
        queue, skips = self._queue, self._config.max_seqs
        while head := queue.head():
            group = queue.group(head)
            if priority is not None and group.priority > priority:
                break
            wait = _Wait.PREFIX if group in but_for else self._try_admit(head, step)
            if wait is _Wait.PREFIX and group.added > 1 and skips:
                queue.skip(group)
                skips -= 1
            elif wait:
                if wait is _Wait.BLOCKS and not group.running:
                    self._backfill(step, group.priority)
                break
        queue.unskip()

    def _try_admit(self, head: Sequence, step: _Step) -> _Wait | None:
        budget = step.budget
        if step.reserved or (budget.prefilled and not budget.tokens):
            return _Wait.STEP
        if self._is_full(step) and not self._batch.slot_victim(head):
            return _Wait.STEP
        if head in self._batch.paused:
            if not (head.pending and self._has_budget(head, head.computed, step)):
                return _Wait.STEP
            return self._start(head, None, step)
        if head.lookup and self._batch.running:
            estimate = self._prefixes.estimate(head)
            if wait := self._obstacle(head, estimate, step):
                return wait
        lookup = self._prefixes.look_up(head)
        if wait := self._obstacle(head, lookup, step):
            return wait
        while not self._batch.fits(lookup):
            victim = next(iter(self._batch.paused), None) or self._batch.block_victim(head, lookup)
            if victim is None:
                return _Wait.BLOCKS
            self._unplan(victim, step)
            self._batch.preempt(victim)
            if self._batch.fits(lookup):  # It may need more, if the victim held some of its prefix.
                lookup = self._prefixes.look_up(head)
        return _Wait.STORE if self._batch.may_gain(head) else self._start(head, lookup, step)

    def _obstacle(self, head: Sequence, lookup: Lookup, step: _Step) -> _Wait | None:
        if self._awaits_prefix(head, lookup, step):
            return _Wait.PREFIX
        if not self._has_budget(head, lookup.hit, step):
            return _Wait.STEP
        if self._batch.fits(lookup):
            return _Wait.STORE if self._batch.may_gain(head) else None
        return (
            None if self._batch.paused or self._batch.block_victim(head, lookup) else _Wait.BLOCKS
        )

    def _awaits_prefix(self, head: Sequence, lookup: Lookup, step: _Step) -> bool:
        """Requests that share a prompt wait for it, and compute it once."""
        size, shared = self._block_size, lookup.shared
        if self._caching and shared + size <= head.reusable:
            while step.unhashed:
                sequence, start, stop = step.unhashed.pop()
                step.coming.update(
                    sequence.key(b, size) for b in range(start // size, stop // size)
                )
            if step.coming and head.key(shared // size, size) in step.coming:
                return True
        return lookup.hit < shared and self._batch.is_promised(head, shared)

    def _has_budget(self, head: Sequence, start: int, step: _Step) -> bool:
        """Streams that took the whole budget are dealt with as if they held every slot."""
        budget = step.budget
        return not budget.prefilled or budget.offer(start, len(head.tokens) - start) > 0

    def _is_full(self, step: _Step) -> bool:
        no_slot = len(self._batch.running) >= self._config.max_seqs or len(step.spans) >= step.most
        return no_slot or not step.budget.tokens

    def _backfill(self, step: _Step, priority: int) -> None:
        for group in list(self._queue.parallel):
            while group.waiting and group.burst < BACKFILL_CHOICES and group.priority <= priority:
                choice = next(iter(group.waiting))
                if self._is_full(step) or choice in self._batch.paused:
                    break
                uncached = choice.reusable - self._prefixes.estimate(choice).shared
                if uncached >= self._block_size or self._try_admit(choice, step):
                    break

    def _start(self, head: Sequence, lookup: Lookup | None, step: _Step) -> _Wait | None:
        """Give it a slot and a span. Without a lookup, it was paused and has its blocks."""
        budget, start = step.budget, lookup.hit if lookup else head.computed
        least = 1
        if not (budget.prefilled or self._queue.group(head).active):
            least = min(len(head.tokens) - start, MIN_CHUNK, budget.size // 2)
        while (self._is_full(step) or budget.tokens < least) and (
            victim := self._batch.slot_victim(head)
        ):
            self._unplan(victim, step)
            self._batch.pause(victim)
        if self._is_full(step):
            return _Wait.STEP
        if lookup:
            self._batch.admit(head, lookup)
        else:
            self._batch.resume(head)
        step.admitted.add(head)
        if self._plan_span(head, step) > 1:
            self._queue.group(head).prefilled_at = self._plans
        return None

    def _unplan(self, sequence: Sequence, step: _Step) -> None:
        span = next((span for span in reversed(step.spans) if span.sequence is sequence), None)
        if span:
            step.spans.remove(span)
            step.budget.refund(span.start, span.stop - span.start, prompt=sequence.pending > 1)
