"""Chooses a step's tokens: decodes, then chunks of running prompts, then new admissions."""

from collections.abc import Container
from dataclasses import dataclass, field
from enum import Enum, auto

from stoker.config import CacheConfig, SchedulerConfig
from stoker.scheduler.budget import MIN_CHUNK_TOKENS, TokenBudget
from stoker.scheduler.prompt_logprobs import LogprobsKey
from stoker.scheduler.request_queue import SequenceGroup
from stoker.scheduler.running_batch import RunningBatch
from stoker.scheduler.sequence import PrefixLookup, ScheduledSeq, Sequence

# This many choices of a running prompt may pass a request that waits for blocks. They need few of
# their own, and one at a time they would keep the prompt's blocks for that many times as long.
MAX_BACKFILL_CHOICES = 16


class _WaitFor(Enum):
    """Why a sequence is not admitted."""

    NEXT_STEP = auto()  # There is no batch slot, or no token budget.
    PREFIX = auto()  # Another sequence is computing it.
    BLOCKS = auto()
    REMOTE_KV = auto()


@dataclass(slots=True)
class _Step:
    """The step that is being built."""

    budget: TokenBudget
    max_seqs: int
    is_only_sequence: bool  # Whether the scheduler has one sequence in all.
    # Positions that are being computed, until their blocks are hashed into `coming_hashes`.
    unhashed: list[ScheduledSeq]
    coming_hashes: set[bytes] = field(default_factory=set)
    # The prompt logprobs that those positions will leave, with the most top logprobs of each.
    coming_logprobs: dict[LogprobsKey, int] = field(default_factory=dict)
    scheduled: list[ScheduledSeq] = field(default_factory=list)
    admitted: set[Sequence] = field(default_factory=set)
    # Whether the rest of the budget is withheld, so that a bidirectional image gets its turn.
    is_reserved: bool = False


class BatchBuilder:
    """Divides each step's token budget among the running and the waiting sequences."""

    def __init__(
        self,
        batch: RunningBatch,
        config: SchedulerConfig,
        cache: CacheConfig,
        *,
        bidirectional_mm: bool,
    ) -> None:
        # Running sequences that the last step left out only because others took its budget.
        self.passed_over: list[Sequence] = []
        self._batch = batch
        self._queue = batch.queue
        self._prefix_cache = batch.prefix_cache
        self._prompt_logprobs = batch.prompt_logprobs
        self._config = config
        self._bidirectional_mm = bidirectional_mm
        self._block_size = cache.block_size
        self._prefix_caching = cache.enable_prefix_caching
        self._num_steps = 0
        self._parallel_first = False  # Whether parallel requests' prompts lead in the next step.

    def build(
        self,
        budget: TokenBudget,
        max_seqs: int,
        in_flight: list[ScheduledSeq],
        *,
        is_only_sequence: bool,
    ) -> list[ScheduledSeq]:
        """Schedule up to `max_seqs` sequences that are not in flight."""
        self._num_steps += 1
        self.passed_over = []
        step = _Step(budget, max_seqs, is_only_sequence, unhashed=list(in_flight))
        prefills = []
        # Decodes go first, so that a long prompt only ever takes what they leave.
        for sequence in self._batch.running:
            if sequence.in_flight:
                continue
            if sequence.num_uncomputed_tokens > 1:
                prefills.append(sequence)
            else:
                self._schedule_running(sequence, step)
        self._schedule_prefills(prefills, step)
        return step.scheduled

    def _schedule_prefills(self, prefills: list[Sequence], step: _Step) -> None:
        """Schedule single prompts in order, then admissions, then parallel requests' prompts.

        Parallel requests take turns. They lead in the next step if they got the smaller part of
        this one.
        """
        groups = {sequence: self._queue.group_of(sequence) for sequence in prefills}
        parallel = {group for group in groups.values() if group.is_parallel}
        parallel_first = self._parallel_first
        for sequence in prefills:
            # An admission that comes before this prompt must not compute the same blocks.
            if groups[sequence] in parallel and sequence.num_uncomputed_tokens >= self._block_size:
                start = sequence.num_computed_tokens
                step.unhashed.append(ScheduledSeq(sequence, start, start + self._block_size))

        def sort_key(sequence: Sequence) -> tuple[int, bool, int]:
            group = groups[sequence]
            if group in parallel:
                return group.priority, not parallel_first, group.last_prefill_step
            return group.priority, parallel_first, 0

        admitted_priority = None
        num_parallel_tokens = 0
        was_cut_short = needs_whole_step = False
        for sequence in sorted(prefills, key=sort_key):
            group = groups[sequence]
            if group not in parallel:
                self._schedule_running(sequence, step)
                continue
            if not parallel_first and admitted_priority != group.priority:
                admitted_priority = group.priority
                self._admit_waiting(step, except_for=parallel, max_priority=group.priority)
            if sequence in self._queue or sequence in step.admitted:
                continue  # An admission has paused or preempted it meanwhile.
            was_reserved = step.is_reserved
            num_tokens = self._schedule_running(sequence, step)
            num_parallel_tokens += num_tokens
            if num_tokens < sequence.num_uncomputed_tokens:
                was_cut_short = True
            if step.is_reserved and not was_reserved:
                needs_whole_step = True
            if num_tokens:
                group.last_prefill_step = self._num_steps
        got_smaller_part = 2 * num_parallel_tokens < step.budget.num_prefill_tokens
        self._parallel_first = needs_whole_step or (was_cut_short and got_smaller_part)
        self._admit_waiting(step)

    def _schedule_running(self, sequence: Sequence, step: _Step) -> int:
        """Give a running sequence what it can have of the step, and return how many tokens."""
        budget = step.budget
        start = sequence.num_computed_tokens
        limit = len(sequence.token_ids)
        is_prefill = limit > start + 1
        if is_prefill:
            for manager in self._batch.managers:
                limit = min(limit, manager.max_computable_tokens(sequence))
        # A prompt may end in a placeholder, so even a single token may have to wait for its image.
        if sequence.mm_items and (item := sequence.next_unencoded_item()):
            limit = min(limit, max(start, item.start))
            # While the image is encoded, other prompts to be scored wait for what follows it.
            self._expect_logprobs(ScheduledSeq(sequence, start, limit + self._block_size), step)
        wanted = limit - start
        if self._config.long_prefill_token_threshold and not step.is_only_sequence:
            wanted = min(wanted, self._config.long_prefill_token_threshold)
        if wanted <= 0:
            return 0
        if step.is_reserved or len(step.scheduled) >= step.max_seqs:
            self.passed_over.append(sequence)
            return 0
        stop = start + budget.affordable(start, wanted)
        # The tokens of a bidirectional image attend to each other, so no chunk may end among them.
        if self._bidirectional_mm and (item := next(sequence.mm_items_in(stop, stop), None)):
            if item.start > start:
                stop = item.start
            elif item.stop - start <= budget.remaining:
                stop = item.stop
            elif item.stop - start > budget.max_tokens:
                return 0  # No step can hold it, so it is not waiting for its turn.
            else:
                stop = start
                step.is_reserved = True  # Otherwise new arrivals could keep it out for ever.
        if stop == start:
            self.passed_over.append(sequence)
            return 0
        scheduled = ScheduledSeq(sequence, start, stop)
        budget.spend(start, stop - start, is_prefill=is_prefill)
        for manager in self._batch.managers:
            manager.allocate_slots(scheduled)
        step.scheduled.append(scheduled)
        step.unhashed.append(scheduled)
        return stop - start

    def _admit_waiting(
        self,
        step: _Step,
        except_for: Container[SequenceGroup] = (),
        max_priority: int | None = None,
    ) -> None:
        """Admit sequences in the queue's order, until one has to wait.

        A request with several sequences holds up no other while it waits for its prefix. Nor does
        a prompt to be scored, or a step would hold only one question of a multiple-choice task.
        """
        queue = self._queue
        skips_left = self._config.max_num_seqs
        while head := queue.peek():
            group = queue.group_of(head)
            if max_priority is not None and group.priority > max_priority:
                break
            wait = _WaitFor.PREFIX if group in except_for else self._try_admit(head, step)
            may_be_passed = group.num_added > 1 or head.prompt_logits_from is not None
            if wait is _WaitFor.PREFIX and may_be_passed and skips_left:
                queue.skip(group)
                skips_left -= 1
            elif wait:
                if wait is _WaitFor.BLOCKS and not group.running:
                    self._backfill(step, group.priority)
                break
        queue.unskip_all()

    def _try_admit(self, head: Sequence, step: _Step) -> _WaitFor | None:
        """Admit a sequence, preempting others where that is fair, or return why it must wait."""
        batch = self._batch
        if step.is_reserved or (step.budget.num_prefill_tokens and not step.budget.remaining):
            return _WaitFor.NEXT_STEP
        if self._is_full(step) and not batch.find_slot_victim(head):
            return _WaitFor.NEXT_STEP
        if head in batch.paused:
            start = head.num_computed_tokens
            if not (head.num_uncomputed_tokens and self._has_budget(head, start, step)):
                return _WaitFor.NEXT_STEP
            return self._start(head, None, step)
        if head.prefix_lookup and batch.running:
            estimate = self._prefix_cache.estimate(head)
            if wait := self._reason_to_wait(head, estimate, step):
                return wait
        lookup = self._prefix_cache.look_up(head)
        if wait := self._reason_to_wait(head, lookup, step):
            return wait
        while not batch.fits(lookup):
            victim = batch.first_paused() or batch.find_block_victim(head, lookup)
            if victim is None:
                return _WaitFor.BLOCKS
            self._unschedule(victim, step)
            batch.preempt(victim)
            if batch.fits(lookup):  # It may need more, if the victim held some of its prefix.
                lookup = self._prefix_cache.look_up(head)
        if batch.needs_external_lookup(head):
            return _WaitFor.REMOTE_KV
        return self._start(head, lookup, step)

    def _reason_to_wait(self, head: Sequence, lookup: PrefixLookup, step: _Step) -> _WaitFor | None:
        """Why a sequence with this lookup cannot be admitted, even by preempting another."""
        if self._is_prefix_coming(head, lookup, step):
            return _WaitFor.PREFIX
        if not self._has_budget(head, lookup.num_hit_tokens, step):
            return _WaitFor.NEXT_STEP
        if self._batch.fits(lookup):
            return _WaitFor.REMOTE_KV if self._batch.needs_external_lookup(head) else None
        if self._batch.paused or self._batch.find_block_victim(head, lookup):
            return None
        return _WaitFor.BLOCKS

    def _is_prefix_coming(self, head: Sequence, lookup: PrefixLookup, step: _Step) -> bool:
        """Whether another sequence is computing more of its prefix, which is then computed once."""
        size = self._block_size
        shared = lookup.num_shared_tokens
        if self._prefix_caching and shared + size <= head.max_cache_hit:
            self._hash_coming_blocks(step)
            if step.coming_hashes and head.block_hash(shared // size, size) in step.coming_hashes:
                return True
        elif head.prompt_logits_from is not None and self._are_logprobs_coming(head, shared, step):
            return True
        return lookup.num_hit_tokens < shared and self._batch.is_snapshot_coming(head, shared)

    def _are_logprobs_coming(self, head: Sequence, position: int, step: _Step) -> bool:
        """Whether another sequence will leave the prompt logprobs of the block that starts here."""
        if not self._prefix_caching or position + self._block_size >= head.num_prompt_tokens:
            return False
        self._hash_coming_blocks(step)
        key = self._prompt_logprobs.key(head, position // self._block_size)
        return step.coming_logprobs.get(key, -1) >= head.num_top_prompt_logprobs

    def _hash_coming_blocks(self, step: _Step) -> None:
        size = self._block_size
        while step.unhashed:
            sequence, start, stop = scheduled = step.unhashed.pop()
            step.coming_hashes.update(
                sequence.block_hash(index, size) for index in range(start // size, stop // size)
            )
            if sequence.prompt_logits_from is not None:
                self._expect_logprobs(scheduled, step)

    def _expect_logprobs(self, scheduled: ScheduledSeq, step: _Step) -> None:
        num_top = scheduled.sequence.num_top_prompt_logprobs
        for key in self._prompt_logprobs.coming_keys(scheduled):
            step.coming_logprobs[key] = max(num_top, step.coming_logprobs.get(key, 0))

    def _has_budget(self, head: Sequence, start: int, step: _Step) -> bool:
        """Whether prefills have left it any of the token budget.

        If decodes alone took the budget, that is handled as a lack of batch slots.
        """
        budget = step.budget
        if not budget.num_prefill_tokens:
            return True
        return budget.affordable(start, len(head.token_ids) - start) > 0

    def _is_full(self, step: _Step) -> bool:
        return (
            len(self._batch.running) >= self._config.max_num_seqs
            or len(step.scheduled) >= step.max_seqs
            or not step.budget.remaining
        )

    def _backfill(self, step: _Step, max_priority: int) -> None:
        """Admit more choices of running prompts, past a request that waits for blocks."""
        for group in list(self._queue.running_parallel):
            if group.priority > max_priority:
                continue
            while group.waiting and group.num_recent_admissions < MAX_BACKFILL_CHOICES:
                choice = next(iter(group.waiting))
                if self._is_full(step) or choice in self._batch.paused:
                    break
                num_shared = self._prefix_cache.estimate(choice).num_shared_tokens
                if len(choice.token_ids) - num_shared > self._block_size:
                    break
                if self._try_admit(choice, step) is not None:
                    break

    def _start(self, head: Sequence, lookup: PrefixLookup | None, step: _Step) -> _WaitFor | None:
        """Give a sequence a batch slot and tokens. A paused one has blocks, and no lookup."""
        budget = step.budget
        start = lookup.num_hit_tokens if lookup else head.num_computed_tokens
        min_tokens = 1
        if not (budget.num_prefill_tokens or self._queue.group_of(head).num_active):
            min_tokens = min(len(head.token_ids) - start, MIN_CHUNK_TOKENS, budget.max_tokens // 2)
        while self._is_full(step) or budget.remaining < min_tokens:
            victim = self._batch.find_slot_victim(head)
            if victim is None:
                break
            self._unschedule(victim, step)
            self._batch.pause(victim)
        if self._is_full(step):
            return _WaitFor.NEXT_STEP
        if lookup:
            self._batch.admit(head, lookup)
        else:
            self._batch.resume(head)
        step.admitted.add(head)
        if self._schedule_running(head, step) > 1:
            self._queue.group_of(head).last_prefill_step = self._num_steps
        return None

    def _unschedule(self, sequence: Sequence, step: _Step) -> None:
        """Take a sequence out of the step, if it is in it, and refund its tokens."""
        for scheduled in reversed(step.scheduled):
            if scheduled.sequence is sequence:
                step.scheduled.remove(scheduled)
                num_tokens = scheduled.stop - scheduled.start
                is_prefill = sequence.num_uncomputed_tokens > 1
                step.budget.refund(scheduled.start, num_tokens, is_prefill=is_prefill)
                return
