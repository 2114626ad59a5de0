"""The scheduler: `schedule` chooses a batch, and `update_from_output` applies its results.

There is no prefill or decode phase, only tokens known and tokens computed. A new prompt, the next
token of a reply, and a sequence that was preempted or resubmitted are the same case.
"""

import itertools
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from stoker.config import CacheConfig, KVStoreConfig, SchedulerConfig
from stoker.intmath import ceil_div
from stoker.ipc.engine_messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    Logprobs,
    PrefillChunk,
    SchedulerStats,
)
from stoker.ipc.model_info import KVCacheGroupPlan
from stoker.scheduler.batch_builder import BatchBuilder
from stoker.scheduler.batch_inputs import describe_new, find_encoder_inputs, make_token_batch
from stoker.scheduler.block_record import BlockRecord
from stoker.scheduler.budget import DraftBudget, StepTimeModel, TokenBudget
from stoker.scheduler.cache_recovery import CacheRecorder
from stoker.scheduler.drafts import DraftPlanner, record_acceptance
from stoker.scheduler.kv_cache_manager import CacheManager, PagedManager, RecurrentManager
from stoker.scheduler.lora_slots import LoraSlotManager
from stoker.scheduler.output import (
    PLACEHOLDER_TOKEN,
    DraftProvider,
    MaskProvider,
    MaskRequest,
    ModelRunnerOutput,
    SchedulerOutput,
)
from stoker.scheduler.remote_kv import RemoteKVWaiters
from stoker.scheduler.running_batch import RunningBatch
from stoker.scheduler.sequence import ScheduledSeq, Sequence, make_sequences


@dataclass(slots=True)
class _PendingBatch:
    """The scheduler's own record of a `SchedulerOutput`, until its results are applied."""

    batch_id: int
    sequences: list[Sequence]  # By row.
    scheduled: list[ScheduledSeq]  # Without the rows that `trim` has dropped.
    is_committed: bool = False


class StepResult(NamedTuple):
    """What `update_from_output` made of a batch."""

    outputs: list[
        EngineCoreOutput
    ]  # The caller must finish each request whose output has a finish reason.
    started: list[Sequence]  # Those that computed their first tokens after their cache hit.


class Scheduler:
    """Owns every sequence of a replica, and decides what each step computes.

    Any one sequence must fit in the KV cache alone; the most urgent then always advances. Up to
    `max_batches_in_flight` batches may be scheduled and not yet committed, and a sequence is in at
    most one of them. With `bidirectional_mm`, an image's tokens attend to each other, so no chunk
    or cache hit ends inside one. A sequence with more tokens than `long_sequence_threshold` shares
    no KV cache with a shorter one, so one that grows past it is computed again.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        cache: CacheConfig,
        *,
        kv_cache_groups: Iterable[KVCacheGroupPlan],
        max_num_batched_tokens: int,
        time_model: StepTimeModel | None = None,
        bidirectional_mm: bool = False,
        long_sequence_threshold: int | None = None,
        max_batches_in_flight: int = 1,
        store: KVStoreConfig | None = None,
        draft_budget: DraftBudget | None = None,
        draft_provider: DraftProvider | None = None,
        mask_provider: MaskProvider | None = None,
        record: BlockRecord | None = None,
        lora_slots: LoraSlotManager | None = None,
    ) -> None:
        """It starts with the blocks in `record`, and keeps that up to date for the next worker."""
        self.max_num_batched_tokens = max_num_batched_tokens
        self.time_model = time_model
        self.draft_budget = draft_budget
        self.sequences: dict[int, Sequence] = {}  # By request id.
        self.managers: list[CacheManager] = [
            (RecurrentManager if group.is_recurrent else PagedManager)(
                group_id,
                group,
                cache.block_size,
                prefix_caching=cache.enable_prefix_caching,
                saves_to_store=store is not None and store.is_kv_producer,
            )
            for group_id, group in enumerate(kv_cache_groups)
        ]
        self._batch = RunningBatch(
            self.managers,
            cache,
            config.max_num_seqs,
            bidirectional_mm=bidirectional_mm,
            has_store=store is not None,
            loads_from_store=store is not None and store.is_kv_consumer,
        )
        self.running = self._batch.running
        self.prompt_logprobs = self._batch.prompt_logprobs
        self._recorder: CacheRecorder | None = None
        if record:
            self._recorder = CacheRecorder(
                record, self._batch, cache.block_size, prefix_caching=cache.enable_prefix_caching
            )
        self.remote_kv = RemoteKVWaiters(self._batch, cache.block_size, self._recorder)
        # Sequences that the last `schedule` or `trim` held back, since their masks were late.
        self.awaiting_masks: list[Sequence] = []
        self._builder = BatchBuilder(self._batch, config, cache, bidirectional_mm=bidirectional_mm)
        self._queue = self._batch.queue
        self._config = config
        self._cache_config = cache
        self._max_batches_in_flight = max_batches_in_flight
        self._long_threshold = long_sequence_threshold
        self._drafts = None
        if draft_budget:
            self._drafts = DraftPlanner(
                draft_budget, draft_provider, self.managers, long_sequence_threshold
            )
        self._mask_provider = mask_provider
        self._lora_slots = lora_slots
        self._batch_ids = itertools.count()
        self._pending: dict[int, _PendingBatch] = {}  # By batch id.
        self._in_flight: list[ScheduledSeq] = []
        self._isolated: deque[ScheduledSeq] = deque()  # Of this step, and not yet in a batch.
        self._failed_grammars: list[Sequence] = []
        self._stats = SchedulerStats()
        self._num_reported_preemptions = 0

    @property
    def kv_cache_usage(self) -> float:
        """The fraction of blocks that sequences hold, in the fullest KV cache group."""
        return max(1 - each.pool.num_available / each.pool.num_blocks for each in self.managers)

    @property
    def num_preemptions(self) -> int:
        return self._batch.num_preemptions

    @property
    def is_waiting_for_input(self) -> bool:
        """Whether a sequence cannot advance without an image, an adapter or the KV store."""
        if self._lora_slots and self._lora_slots.has_waiting:
            return True
        if self.remote_kv.waiting or any(each.next_unencoded_item() for each in self.running):
            return True
        head = self._queue.peek()
        return head is not None and self._batch.needs_external_lookup(head)

    @property
    def due_sequences(self) -> list[Sequence]:
        """Those that should be advancing: the running ones, or with none, the next to admit."""
        head = None if self.running or self.remote_kv.waiting else self._queue.peek()
        return [head] if head else self.running

    @property
    def passed_over(self) -> list[Sequence]:
        """Running sequences that the last step left out only because others came first."""
        return self._builder.passed_over

    @property
    def has_isolated_batches(self) -> bool:
        """Whether the step has more batches, which further calls of `schedule` return."""
        return bool(self._isolated)

    def add_request(self, request: EngineCoreRequest, *, pools_every_token: bool = False) -> None:
        """Put the request's sequences in the waiting queue, or have them wait for an adapter."""
        for sequence in make_sequences(request):
            sequence.pools_every_token = pools_every_token
            if self._long_threshold and len(sequence.token_ids) > self._long_threshold:
                sequence.mark_long()
            self.sequences[sequence.request_id] = sequence
            if self._lora_slots and sequence.adapter:
                self._lora_slots.add(sequence, self._priority_of(sequence))
            else:
                self.enqueue(sequence)

    def enqueue(self, sequence: Sequence) -> None:
        """Put an added sequence in the waiting queue. Any adapter of its must be in a slot."""
        self._queue.add(sequence, self._priority_of(sequence))
        if self._recorder:
            self._recorder.resume(sequence)

    def finish_request(self, request_id: int, *, is_cacheable: bool = True) -> None:
        """Remove a sequence, however it ended. Unless `is_cacheable`, its blocks are evicted."""
        sequence = self.sequences.pop(request_id)
        sequence.is_finished = True
        self._batch.looked_up.discard(sequence)
        if sequence.in_flight:
            self._clear_in_flight([sequence])
        for block_hash in self._hashes_to_evict(sequence, is_cacheable):
            self.prompt_logprobs.evict(block_hash)
            for manager in self.managers:
                manager.pool.evict(block_hash)
                if not is_cacheable:
                    manager.blocks_to_save.pop(block_hash, None)
        self.remote_kv.waiting.discard(sequence)
        if self._lora_slots and sequence.adapter:
            self._lora_slots.remove(sequence)
        if not sequence.is_waiting_for_adapter:
            self._batch.remove(sequence)
        if not (self.running or self._batch.paused) and self.kv_cache_usage:
            raise RuntimeError(
                "KV cache blocks have leaked: some are held, and nothing is running."
            )
        if self._recorder and not self.sequences:  # No further batch may come to do it.
            self._recorder.flush()

    def schedule(self) -> SchedulerOutput | None:
        """Choose the next batch, and allocate its KV cache.

        A suspected poison request gets a batch of its own, so that a crash identifies it: call
        again while `has_isolated_batches`. Returns None only if every sequence that could advance
        waits for an input, a mask or a batch in flight.
        """
        if not self._isolated:
            scheduled, self.awaiting_masks = self._hold_back_unmasked(self._build_step())
            self._isolated.extend(each for each in scheduled if each.sequence.is_isolated)
            if self._isolated:
                scheduled = [each for each in scheduled if not each.sequence.is_isolated]
            if scheduled:
                return self._begin_batch(scheduled, is_isolated=False)
        if self._isolated:
            return self._begin_batch([self._isolated.popleft()], is_isolated=True)
        return None

    def trim(self, batch: SchedulerOutput) -> list[int]:
        """Shorten a batch that was launched before the previous one's tokens were known.

        Returns each row's new stop, which is its start if the row is dropped. A sequence that has
        since finished ran one step too many, and a token whose mask is late will be recomputed.
        """
        pending = self._pending[batch.batch_id]
        live = [each for each in pending.scheduled if not each.sequence.is_finished]
        kept, self.awaiting_masks = self._hold_back_unmasked(live)
        if len(kept) == len(pending.scheduled) and not self.awaiting_masks:
            return batch.tokens.stops
        pending.scheduled = kept
        stops = {sequence: stop for sequence, _, stop in kept}
        self._undo([sequence for sequence in self.awaiting_masks if sequence not in stops])
        rows = zip(pending.sequences, batch.tokens.starts, strict=True)
        return [stops.get(sequence, start) for sequence, start in rows]

    def commit_with_placeholders(
        self,
        batch: SchedulerOutput,
        sampled_rows: list[int],
        prompt_logprobs: dict[int, list[Logprobs]],
    ) -> None:
        """Commit a batch whose tokens are still on the device, for async scheduling.

        Each sampled row gets a placeholder token, so that the next step can be scheduled before
        `update_from_output` is called for this one. Its prompt logprobs are known already.
        """
        pending = self._pending[batch.batch_id]
        for index, row in enumerate(sampled_rows):
            sequence = pending.sequences[row]
            if sequence.num_output_tokens + 1 < sequence.sampling.max_tokens:
                sequence.token_ids.append(PLACEHOLDER_TOKEN - index)
        self._commit(pending, prompt_logprobs)

    def must_sync(self, batch: SchedulerOutput, sampled_rows: list[int]) -> bool:
        """Whether the next step cannot be scheduled until these rows' tokens are known.

        That is so for structured output on a recurrent model. A token whose mask is late has to be
        recomputed, and a recurrent state cannot be rolled back.
        """
        if not batch.tokens.state_sources:
            return False
        sequences = self._pending[batch.batch_id].sequences
        sampled = (sequences[row] for row in sampled_rows)
        return any(each.state_slots and each.sampling.structured_output for each in sampled)

    def update_from_output(
        self, batch: SchedulerOutput, result: ModelRunnerOutput, seconds: float
    ) -> StepResult:
        """Apply the results of a batch that took `seconds`: append its tokens, and check stops.

        Every rank must have completed its writes to the KV cache.
        """
        pending = self._pending.pop(batch.batch_id)
        token_outputs = self._append_tokens(pending.sequences, result)
        if self._drafts:
            self._stats.spec_decode_counts += record_acceptance(
                pending.scheduled, result.num_draft_tokens, token_outputs
            )
        if not pending.is_committed:
            self._commit(pending, result.prompt_logprobs)
        outputs = token_outputs
        if not batch.is_decode or self.prompt_logprobs.unsent:
            outputs = self._make_prompt_outputs(pending, result) + token_outputs
        if self._recorder:
            self._recorder.after_completion(batch.batch_id, pending.sequences)
        started = self._record_step(pending.scheduled, outputs, seconds)
        return StepResult(outputs, started)

    def roll_back(self, batch: SchedulerOutput) -> None:
        """Undo a batch that failed part-way, so that its tokens are scheduled again."""
        self._undo([each.sequence for each in self._pending.pop(batch.batch_id).scheduled])

    def discard(self, batch: SchedulerOutput) -> None:
        """Forget a batch whose results nobody wants, but count the prefill that it did."""
        self._count_prefills(self._pending.pop(batch.batch_id).scheduled)

    def take_failed_grammars(self) -> list[Sequence]:
        """The sequences whose grammars failed since the last call. The caller must finish them."""
        failed, self._failed_grammars = self._failed_grammars, []
        return failed

    def take_preempted_ids(self) -> list[int]:
        """The request ids of the sequences that were preempted since the last call."""
        request_ids, self._batch.preempted_ids = self._batch.preempted_ids, []
        return request_ids

    def make_stats(self) -> SchedulerStats:
        """What the scheduler holds, and what it has done since the last call."""
        stats, self._stats = self._stats, SchedulerStats()
        stats.num_running_reqs = len(self.running)
        stats.num_waiting_reqs = len(self.sequences) - len(self.running)
        stats.kv_cache_usage = self.kv_cache_usage
        stats.num_preemptions = self.num_preemptions - self._num_reported_preemptions
        self._num_reported_preemptions = self.num_preemptions
        return stats

    def check_invariants(self) -> None:
        """Assert that no sequence and no block is lost or counted twice."""
        num_waiting = len(self._queue) + len(self.remote_kv.waiting)
        num_waiting += sum(each.is_waiting_for_adapter for each in self.sequences.values())
        assert len(self.sequences) == len(self.running) + num_waiting
        self._batch.check_invariants()

    def _priority_of(self, sequence: Sequence) -> int:
        return sequence.priority if self._config.policy == "priority" else 0

    # Making a SchedulerOutput.

    def _build_step(self) -> list[ScheduledSeq]:
        """Preempt where blocks or priority demand it, and then share out the token budget."""
        if self._long_threshold:
            self._batch.restart_long(self._long_threshold)
        if not self._batch.grow_running():
            return []
        self._queue.begin_step()
        self._batch.preempt_for_priority()
        has_decodes = any(sequence.num_uncomputed_tokens == 1 for sequence in self.running)
        budget = TokenBudget(self.max_num_batched_tokens, self.time_model, has_decodes=has_decodes)
        # Batches of equal size keep all the stages of a pipeline busy.
        num_seqs = min(len(self.sequences), self._config.max_num_seqs)
        max_seqs = ceil_div(num_seqs, self._max_batches_in_flight)
        return self._builder.build(
            budget, max_seqs, self._in_flight, is_only_sequence=len(self.sequences) == 1
        )

    def _hold_back_unmasked(
        self, scheduled: list[ScheduledSeq]
    ) -> tuple[list[ScheduledSeq], list[Sequence]]:
        """Leave out each token that would be sampled without its structured output mask.

        Returns what can run, and the sequences whose masks are late.
        """
        requests = [
            MaskRequest(sequence.request_id, spec, sequence.num_prompt_tokens, sequence.token_ids)
            for sequence, _, stop in scheduled
            if (spec := sequence.sampling.structured_output) is not None
            and _needs_mask(sequence, stop)
        ]
        if not requests:
            return scheduled, []
        assert self._mask_provider
        num_tokens = sum(stop - start for _, start, stop in scheduled)
        late_ids, failed_ids = self._mask_provider.prepare_masks(
            requests, has_other_work=num_tokens > len(requests)
        )
        runnable, late = [], []
        for each in scheduled:
            sequence, start, stop = each
            if sequence.request_id in failed_ids:
                self._failed_grammars.append(sequence)
            elif sequence.request_id in late_ids:
                late.append(sequence)
                if stop - start > 1:
                    runnable.append(ScheduledSeq(sequence, start, stop - 1))
            else:
                runnable.append(each)
        return runnable, late

    def _begin_batch(self, scheduled: list[ScheduledSeq], *, is_isolated: bool) -> SchedulerOutput:
        """Put these sequences in flight, and describe them for the model runner."""
        sequences = [each.sequence for each in scheduled]
        new_requests = []
        for sequence in sequences:
            sequence.in_flight = True
            if sequence.is_new:
                sequence.is_new = False
                new_requests.append(describe_new(sequence))
        self._in_flight += scheduled
        for manager in self.managers:
            for each in scheduled:
                manager.begin_step(each)

        encoder_inputs = find_encoder_inputs(scheduled)
        has_prefill = any(len(sequence.token_ids) - start > 1 for sequence, start, _ in scheduled)
        all_sample = all(sequence.sampling.max_tokens for sequence in sequences)
        is_decode = all_sample and not has_prefill and not encoder_inputs
        num_draft_slots = {}
        if self._drafts and is_decode:
            num_draft_slots = self._drafts.allocate_slots(sequences, self.max_num_batched_tokens)
        restarted_ids, self._batch.restarted_ids = self._batch.restarted_ids, []
        suspended_ids, self._batch.suspended_ids = self._batch.suspended_ids, []
        batch = SchedulerOutput(
            batch_id=next(self._batch_ids),
            request_ids=[sequence.request_id for sequence in sequences],
            tokens=make_token_batch(scheduled),
            new_requests=new_requests,
            suspended_ids=suspended_ids,
            restarted_ids=restarted_ids,
            encoder_inputs=encoder_inputs,
            has_prefill=has_prefill,
            is_decode=is_decode,
            is_isolated=is_isolated,
            num_draft_slots=num_draft_slots,
            prompt_logits_from={
                row: sequence.prompt_logits_from
                for row, sequence in enumerate(sequences)
                if sequence.prompt_logits_from is not None
            },
        )
        if self._long_threshold:
            batch.tokens.is_long = [sequence.is_long for sequence in sequences]
        if self._lora_slots:
            batch.tokens.lora_slots = self._lora_slots.slots_of(sequences)
        self._pending[batch.batch_id] = _PendingBatch(batch.batch_id, sequences, scheduled)
        batch.tokens.num_touched_blocks = [each.pool.num_touched for each in self.managers]
        if self._recorder:
            self._recorder.before_launch(batch.batch_id)
        return batch

    # Applying a ModelRunnerOutput.

    def _make_prompt_outputs(
        self, pending: _PendingBatch, result: ModelRunnerOutput
    ) -> list[EngineCoreOutput]:
        """The outputs that have no token: prompt logprobs, and the end of a bare prompt."""
        stops = {sequence: stop for sequence, _, stop in pending.scheduled}
        outputs = []
        for row, sequence in enumerate(pending.sequences):
            logprobs = self.prompt_logprobs.unsent.pop(sequence, [])
            is_done = (
                not sequence.sampling.max_tokens
                and stops.get(sequence) == len(sequence.token_ids)
                and row not in result.failures
            )
            if (logprobs or is_done) and not sequence.is_finished:
                output = _make_output(sequence)
                output.prompt_logprobs = logprobs
                output.pooling_output = result.pooling_outputs.get(row)
                if is_done:
                    output.finish_reason = "stop" if sequence.pooling else "length"
                outputs.append(output)
        return outputs

    def _append_tokens(
        self, sequences: list[Sequence], result: ModelRunnerOutput
    ) -> list[EngineCoreOutput]:
        """Append each row's tokens up to its first stop. Returns them, and then the failures."""
        block_size = self._cache_config.block_size
        outputs = []
        stopped_rows = set()
        tokens = zip(result.rows, result.token_ids, result.logprobs, strict=True)
        for row, token_id, logprobs in tokens:
            sequence = sequences[row]
            if sequence.is_finished or row in stopped_rows:
                continue
            sequence.append_token(token_id, block_size)
            output = _make_output(sequence)
            output.new_token_id = token_id
            output.logprobs = logprobs
            position = len(sequence.token_ids) - 1
            if (
                token_id in sequence.sampling.stop_token_ids
                and (row, position) not in result.mid_grammar
            ):
                output.finish_reason = "stop"
            elif sequence.num_output_tokens >= sequence.sampling.max_tokens:
                output.finish_reason = "length"
            if output.finish_reason:
                stopped_rows.add(row)
            outputs.append(output)
        for row, failure in result.failures.items():
            if not (sequences[row].is_finished or row in stopped_rows):
                output = _make_output(sequences[row])
                output.finish_reason = failure
                outputs.append(output)
        return outputs

    def _commit(self, pending: _PendingBatch, prompt_logprobs: dict[int, list[Logprobs]]) -> None:
        """Count a batch's tokens as computed, and cache its full blocks and their logprobs.

        The batch has run, or is queued on the device ahead of any other.
        """
        for each in pending.scheduled:
            sequence, _, stop = each
            for manager in self.managers:
                manager.commit(each)
            sequence.num_computed_tokens = stop
        for row, logprobs in prompt_logprobs.items():
            self.prompt_logprobs.add(pending.sequences[row], logprobs)
        self._clear_in_flight([each.sequence for each in pending.scheduled])
        pending.is_committed = True
        if self._recorder:
            self._recorder.after_commit(pending.batch_id)

    def _record_step(
        self, scheduled: list[ScheduledSeq], outputs: list[EngineCoreOutput], seconds: float
    ) -> list[Sequence]:
        """Add a batch to the statistics and the time model. Returns the sequences it started."""
        num_tokens = sum(stop - start for _, start, stop in scheduled)
        if self.time_model:
            work = sum(self.time_model.work(start, stop - start) for _, start, stop in scheduled)
            self.time_model.observe(num_tokens, work, seconds)
        self._stats.num_scheduled_tokens += num_tokens
        self._stats.step_seconds += seconds
        self._stats.num_iteration_tokens += sum(
            1 for output in outputs if output.new_token_id is not None
        )
        self._count_prefills(scheduled)
        started = [each for each, start, _ in scheduled if start == each.num_cached_tokens]
        self._stats.started_ids += [sequence.request_id for sequence in started]
        return started

    def _count_prefills(self, scheduled: list[ScheduledSeq]) -> None:
        for sequence, start, stop in scheduled:
            if start < sequence.num_prompt_tokens:
                stop = min(stop, sequence.num_prompt_tokens)
                prefill = PrefillChunk(
                    sequence.request_id, start, stop, sequence.num_external_tokens
                )
                self._stats.prefill_chunks.append(prefill)
                # A recomputed token is not counted again.
                first_uncounted = max(start, sequence.num_counted_tokens)
                self._stats.num_iteration_tokens += max(0, stop - first_uncounted)
                sequence.num_counted_tokens = max(sequence.num_counted_tokens, stop)

    def _undo(self, sequences: list[Sequence]) -> None:
        """Take sequences out of flight without committing them.

        Paged KV can be written again. A recurrent state may be half advanced, so its sequence is
        preempted.
        """
        self._clear_in_flight(sequences)
        for sequence in sequences:
            if sequence.state_slots:
                self._batch.preempt(sequence)

    def _clear_in_flight(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.in_flight = False
        self._in_flight = [each for each in self._in_flight if each.sequence.in_flight]

    def _hashes_to_evict(self, sequence: Sequence, is_cacheable: bool) -> list[bytes]:
        """The blocks of a finished sequence that must not stay in the prefix cache.

        With prefix caching off, blocks from the KV store stay only while a sequence that was looked
        up still needs them.
        """
        if not is_cacheable:
            return sequence.block_hashes
        if self._cache_config.enable_prefix_caching:
            return []
        hashes = sequence.block_hashes
        shared = (_common_prefix_length(hashes, o.block_hashes) for o in self._batch.looked_up)
        return hashes[max(shared, default=0) :]


def _needs_mask(sequence: Sequence, stop: int) -> bool:
    """Whether a sequence with structured output must have its next mask to run up to `stop`.

    After a placeholder the mask cannot be computed yet, and `trim` asks for it.
    """
    will_sample = stop == len(sequence.token_ids) and sequence.sampling.max_tokens > 0
    return will_sample and not sequence.has_placeholder


def _make_output(sequence: Sequence) -> EngineCoreOutput:
    return EngineCoreOutput(
        sequence.request_id,
        num_cached_tokens=sequence.num_cached_tokens or 0,
        num_external_tokens=sequence.num_external_tokens,
    )


def _common_prefix_length(hashes: list[bytes], others: list[bytes]) -> int:
    """How many leading block hashes are equal. Each covers all before it, so bisection works."""
    indices = range(min(len(hashes), len(others)))
    return bisect_left(indices, True, key=lambda index: hashes[index] != others[index])
