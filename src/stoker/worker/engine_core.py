"""The step loop of one replica: schedule, execute the model, sample, and update the scheduler.

With async scheduling, step N+1 is scheduled and launched while the tokens of step N are still on
the device. Placeholder tokens stand for them, and the forward pass reads the real ones there. Step
N+1 samples only after those tokens have reached the host, so masks and penalties see real tokens.
The device runs everything in order, so a block may be shared or freed while work on it is queued.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from stoker.config import Config
from stoker.ipc.engine_messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    ResolvedPooling,
    ResolvedSampling,
    SchedulerStats,
)
from stoker.ipc.heartbeat import Heartbeat, Phase
from stoker.ipc.lora_messages import AdapterPart
from stoker.ipc.model_info import MemoryPlan
from stoker.models.encoders import EncoderError
from stoker.models.interfaces import Model
from stoker.models.pooling.interfaces import Pooler
from stoker.scheduler.block_pool import BlockPool
from stoker.scheduler.block_record import BlockRecord
from stoker.scheduler.budget import (
    ACCELERATOR_MEMORY_BOUND_TOKENS,
    CPU_MEMORY_BOUND_TOKENS,
    DraftBudget,
    StepTimeModel,
    target_step_seconds,
)
from stoker.scheduler.encoder_cache import EncoderCacheManager
from stoker.scheduler.lora_slots import LoraSlotManager
from stoker.scheduler.output import SchedulerOutput
from stoker.scheduler.scheduler import Scheduler
from stoker.scheduler.sequence import Sequence
from stoker.scheduler.watchdog import StallWatchdog
from stoker.worker.core_interface import WARM_UP_REQUEST_ID, Core, log_lowered_budget
from stoker.worker.forward_runner import ForwardRunner
from stoker.worker.kv_connector.scheduler import KVConnectorScheduler
from stoker.worker.kv_connector.worker import KVConnectorWorker
from stoker.worker.lora_manager import LoraManager
from stoker.worker.memory_plan import bidirectional_item_tokens, min_batched_tokens
from stoker.worker.model_runner import ModelRunner, PendingStep
from stoker.worker.pooling.decoder_runner import PoolingModelRunner
from stoker.worker.spec_decode import Proposer
from stoker.worker.structured_output import StructuredOutputManager

log = logging.getLogger(__name__)

# The sleep between steps that find nothing to schedule. A message ends it early.
BLOCKED_SLEEP_SECONDS = 0.02

_Positions = list[tuple[int, int, int]]  # The request id, start and stop of each sequence.


@dataclass(slots=True)
class _LaunchedStep:
    """A batch that the model runner has started, and whose results are not yet applied."""

    batch: SchedulerOutput
    pending: PendingStep
    positions: _Positions  # For the heartbeat.
    start_time: float
    wait_for_device: Callable[[], None] | None = None  # If it has no tokens to wait for.


class EngineCore(Core):
    """Runs the scheduler and the model runner of one replica of a decoder, on its driver rank."""

    def __init__(
        self,
        config: Config,
        plan: MemoryPlan,
        forward: ForwardRunner,
        *,
        time_model: StepTimeModel,
        heartbeat: Heartbeat,
        proposer: Proposer | None,
        kv_worker: KVConnectorWorker | None,
        pooler: Pooler | None = None,
        record: BlockRecord | None = None,
    ) -> None:
        model = forward.model
        self._heartbeat = heartbeat
        self._time_model = time_model
        self._structured_output = StructuredOutputManager()
        self._pooler = pooler
        self._runner = (
            PoolingModelRunner(forward, pooler)
            if pooler
            else ModelRunner(
                forward, proposer, self._structured_output, config.sampling.logprobs_mode
            )
        )
        draft_budget = None
        if config.speculative and proposer:
            draft_budget = DraftBudget(
                config.speculative.num_speculative_tokens,
                proposer.cost,
                CPU_MEMORY_BOUND_TOKENS
                if model.ops.device.is_host
                else ACCELERATOR_MEMORY_BOUND_TOKENS,
                model.routed_share,
                time_model.break_even_context,
            )
        lora_slots = None
        if forward.lora:
            slots = forward.lora.slots
            lora_slots = LoraSlotManager(slots.config.max_loras, slots.num_matrix_slots)
        self.scheduler = Scheduler(
            config.scheduler,
            config.cache,
            kv_cache_groups=plan.kv_cache_groups,
            max_num_batched_tokens=plan.max_num_batched_tokens,
            time_model=time_model if config.scheduler.enable_chunked_prefill else None,
            bidirectional_mm=bidirectional_item_tokens(model) > 0,
            long_sequence_threshold=model.long_sequence_threshold,
            max_batches_in_flight=forward.max_batches_in_flight,
            store=config.kv_store if kv_worker else None,
            draft_budget=draft_budget,
            draft_provider=self._runner,
            mask_provider=self._structured_output,
            record=record,
            lora_slots=lora_slots,
        )
        self._lora = LoraManager(lora_slots, self.scheduler, forward) if lora_slots else None
        self.kv_connector: KVConnectorScheduler | None = None
        if kv_worker and config.kv_store:
            self.kv_connector = KVConnectorScheduler(
                kv_worker, self.scheduler, time_model, plan.block_size, config.kv_store
            )
        self._encoder_cache = EncoderCacheManager() if model.mm_encoder else None
        self._watchdog = StallWatchdog()
        self._async_scheduling = _uses_async_scheduling(config, model, pools=bool(pooler))
        self._is_only_rank = (
            config.parallel.world_size == 1 and not model.parallel_state.uses_dp_with_ep
        )
        self._in_flight: deque[_LaunchedStep] = deque()  # Not sampled yet. The oldest first.
        self._unsynced: _LaunchedStep | None = None  # Sampled, with its tokens on the device.
        self._deferred_aborts: set[int] = set()  # Of requests that were in flight.
        self._last_finish_time = 0.0
        self._num_empty_steps = 0  # In a row, with nothing else under way either.

    @property
    def has_requests(self) -> bool:
        return bool(self.scheduler.sequences)

    @property
    def request_ids(self) -> list[int]:
        return list(self.scheduler.sequences)

    @property
    def running_ids(self) -> list[int]:
        return [sequence.request_id for sequence in self.scheduler.running]

    @property
    def block_pools(self) -> list[BlockPool]:
        return [manager.pool for manager in self.scheduler.managers]

    @property
    def idle_timeout(self) -> float:
        loads = self.kv_connector.loads if self.kv_connector else None
        if self._num_empty_steps and loads and not self.scheduler.running:
            return loads.seconds_to_next_deadline
        if self._num_empty_steps > 1 and self.has_requests:
            return BLOCKED_SLEEP_SECONDS
        return 0 if self.has_requests or self._runner.forward.uncaptured_sizes else math.inf

    def add_request(self, request: EngineCoreRequest) -> None:
        self._heartbeat.set_phase(
            Phase.SCHEDULING, [(request.request_id, 0, len(request.all_token_ids))]
        )
        pools_every_token = False
        if self._pooler and request.pooling:
            pools_every_token = not self._pooler.reads_only_last_token(request.pooling)
        self.scheduler.add_request(request, pools_every_token=pools_every_token)

    def abort_requests(self, request_ids: list[int]) -> None:
        """Finish these requests, or for those in flight, do so when their step ends."""
        for request_id in request_ids:
            sequence = self.scheduler.sequences.get(request_id)  # It may have just finished.
            if sequence and sequence.in_flight:
                self._deferred_aborts.add(request_id)
            elif sequence:
                self._finish_request(request_id)

    def load_adapter_part(self, part: AdapterPart) -> None:
        assert self._lora
        self._publish(Phase.SCHEDULING)
        self._lora.load(part)

    def warm_up(self) -> None:
        request = EngineCoreRequest(WARM_UP_REQUEST_ID, [0], 1, ResolvedSampling(max_tokens=1))
        if self._pooler:
            request.pooling = ResolvedPooling(task=self._pooler.info.tasks[0])
        self.scheduler.add_request(request)
        batch = self.scheduler.schedule()
        assert batch
        start_time = time.perf_counter()
        pending = self._runner.execute_model(batch)
        self._runner.sample_tokens(pending, batch.tokens.stops)
        result = self._runner.get_output(pending)
        seconds = time.perf_counter() - start_time
        self._time_model.one_token_seconds = seconds
        self.scheduler.update_from_output(batch, result, seconds)
        self._finish_request(WARM_UP_REQUEST_ID)
        self.scheduler.make_stats()  # Discarded, since this was no client's request.

    def lower_token_budget(self, num_tokens: int) -> bool:
        limit = max(num_tokens, min_batched_tokens(self._runner.model))
        if limit >= self.scheduler.max_num_batched_tokens:
            return False
        self.scheduler.max_num_batched_tokens = limit
        return True

    def step(self) -> Iterator[list[EngineCoreOutput]]:
        scheduler = self.scheduler
        if self._lora and self.fetch_adapter_part:
            self._lora.advance(self.fetch_adapter_part)
        blocked_by_encoder = yield from self._run_encoder()
        unsynced = self._unsynced
        if unsynced and scheduler.must_sync(unsynced.batch, unsynced.pending.sampled_rows):
            yield from self._sync_outputs()
        self._publish(Phase.SCHEDULING)
        yield from self._finish_stalled(self._watchdog.find_stalled(scheduler.due_sequences))

        batch = scheduler.schedule()
        if self.on_scheduled:
            self.on_scheduled(self.running_ids)
        self._watchdog.reset(
            [*scheduler.passed_over, *scheduler.awaiting_masks, *blocked_by_encoder]
        )
        grammar_failures = self._finish_failed_grammars()
        if grammar_failures:
            yield grammar_failures
        is_waiting = blocked_by_encoder or scheduler.awaiting_masks
        if batch or self._in_flight or self._unsynced or is_waiting or grammar_failures:
            self._num_empty_steps = 0
        else:
            self._num_empty_steps += 1
            if not scheduler.is_waiting_for_input:  # Nothing under way could unblock them.
                yield from self._finish_stalled(list(scheduler.due_sequences))

        if batch is None:
            if self._in_flight:
                yield from self._finish_step()
            yield from self._sync_outputs()
            self._runner.forward.join_dp_step()
            return
        yield from self._run_batches(batch)
        if len(self._in_flight) == self._runner.forward.max_batches_in_flight:
            yield from self._finish_step()

    def idle(self) -> None:
        """Use a turn without requests: serve other replicas' experts, and capture a CUDA graph."""
        forward = self._runner.forward
        forward.join_dp_step()
        if forward.uncaptured_sizes:
            self._heartbeat.set_phase(Phase.WARMING_UP)
            forward.capture_next_size()

    def make_stats(self) -> SchedulerStats:
        stats = self.scheduler.make_stats()
        stats.preempted_ids = self.scheduler.take_preempted_ids()
        return stats

    def _run_encoder(self) -> Generator[list[EngineCoreOutput], None, list[Sequence]]:
        """Give the encoder one slice of time, and return the sequences that were waiting for it.

        Yields the output of a request whose image the encoder refuses.
        """
        cache = self._encoder_cache
        encoder = self._runner.encoder
        if cache is None or encoder is None:
            return []
        running = self.scheduler.running
        if task := cache.next_task(running, encoder.key_in_progress):
            positions = [(task.sequence.request_id, task.item.start, task.item.stop)]
            self._heartbeat.set_phase(Phase.PREFILL, positions)
            has_decodes = any(sequence.num_uncomputed_tokens == 1 for sequence in running)
            seconds = target_step_seconds(has_decodes=has_decodes)
            try:
                if encoder.encode(task.key, task.item, seconds):
                    cache.add(task)
            except EncoderError as error:
                encoder.cancel()
                if not task.sequence.in_flight:  # Otherwise it fails again in a later step.
                    log.warning("An image could not be encoded: %s", error)
                    request_id = task.sequence.request_id
                    self._finish_request(request_id)
                    yield [EngineCoreOutput(request_id, finish_reason="encoder_failed")]
        else:
            encoder.cancel()
        encoder.free(cache.take_freed())
        return cache.blocked

    def _run_batches(self, batch: SchedulerOutput | None) -> Iterator[list[EngineCoreOutput]]:
        """Launch a step's first batch, and then any others.

        A suspected poison request runs with nothing else in flight, so that a crash identifies it.
        Every batch is launched from one line: the supervisor logs a repeated traceback only once.
        """
        while batch:
            if batch.is_isolated:
                yield from self._drain()
            self._execute_model(batch)
            has_more = self.scheduler.has_isolated_batches
            if batch.is_isolated or has_more:
                yield from self._drain()
            batch = self.scheduler.schedule() if has_more else None

    def _execute_model(self, batch: SchedulerOutput) -> None:
        """Launch a batch's forward pass and put it in flight, unless it runs out of memory."""
        start_time = time.perf_counter()
        tokens = batch.tokens
        positions = list(zip(batch.request_ids, tokens.starts, tokens.stops, strict=True))
        self._publish(_phase_of(batch), positions)
        previous = self._unsynced.pending if self._unsynced else None
        try:
            pending = self._runner.execute_model(batch, previous)
        except Exception as error:
            if not self._recover_from_oom(error, batch, positions):
                raise
        else:
            self._in_flight.append(_LaunchedStep(batch, pending, positions, start_time))

    def _drain(self) -> Iterator[list[EngineCoreOutput]]:
        """Finish every step that has been launched."""
        while self._in_flight:
            yield from self._finish_step()
        yield from self._sync_outputs()

    def _finish_step(self) -> Iterator[list[EngineCoreOutput]]:
        """Sample the oldest step in flight, and apply its results unless scheduling is async."""
        step = self._in_flight[0]
        batch = step.batch
        stops = batch.tokens.stops
        if self._unsynced:
            yield from self._sync_outputs()
            stops = self.scheduler.trim(batch)
            self._watchdog.reset(self.scheduler.awaiting_masks)
            if stops != batch.tokens.stops:
                rows = zip(batch.request_ids, batch.tokens.starts, stops, strict=True)
                step.positions = [(id_, start, stop) for id_, start, stop in rows if stop > start]
            if grammar_failures := self._finish_failed_grammars():
                yield grammar_failures
        self._publish(_phase_of(batch))
        self._in_flight.popleft()
        try:
            self._runner.sample_tokens(step.pending, stops)
        except Exception as error:
            if not self._recover_from_oom(error, batch, step.positions):
                raise
            return
        if not step.pending.sampled_rows:
            step.wait_for_device = self._runner.model.ops.device.record_event()
        if not self._async_scheduling:
            yield self._apply_output(step)
        elif step.positions:
            self.scheduler.commit_with_placeholders(
                batch, step.pending.sampled_rows, step.pending.output.prompt_logprobs
            )
            self._unsynced = step
            if self.kv_connector:
                self.kv_connector.after_commit([])  # Before the next step reuses any of its blocks.
        else:
            self.scheduler.discard(batch)

    def _sync_outputs(self) -> Iterator[list[EngineCoreOutput]]:
        """Wait for the tokens that async scheduling has left on the device, and apply them."""
        if step := self._unsynced:
            self._publish(_phase_of(step.batch))
            self._unsynced = None
            yield self._apply_output(step)

    def _apply_output(self, step: _LaunchedStep) -> list[EngineCoreOutput]:
        """Wait for a sampled step, update the scheduler, and finish the requests that ended."""
        if step.wait_for_device:
            step.wait_for_device()
        result = self._runner.get_output(step.pending)
        self._publish(Phase.SCHEDULING)
        start_time = step.start_time
        if self._async_scheduling:  # Steps overlap, and no time is counted twice.
            start_time = max(start_time, self._last_finish_time)
        self._last_finish_time = time.perf_counter()
        seconds = self._last_finish_time - start_time
        outputs, started = self.scheduler.update_from_output(step.batch, result, seconds)
        for output in outputs:
            if output.finish_reason:
                self._finish_request(
                    output.request_id, is_cacheable=output.finish_reason != "not_finite"
                )
        if self.kv_connector:
            self.kv_connector.after_commit(started)
        if self._deferred_aborts:
            request_ids = list(self._deferred_aborts)
            self._deferred_aborts.clear()
            self.abort_requests(request_ids)
        return outputs

    def _recover_from_oom(
        self, error: Exception, batch: SchedulerOutput, positions: _Positions
    ) -> bool:
        """If a batch ran out of device memory, roll it back and halve the token budget.

        Returns False if that cannot help, or if there are other ranks, which would not know of it.
        """
        num_tokens = sum(stop - start for _, start, stop in positions)
        may_retry = self._is_only_rank and self._runner.model.ops.device.is_out_of_memory(error)
        if not (may_retry and self.lower_token_budget(num_tokens // 2)):
            return False
        self.scheduler.roll_back(batch)
        log_lowered_budget(num_tokens, self.scheduler.max_num_batched_tokens)
        return True

    def _finish_failed_grammars(self) -> list[EngineCoreOutput]:
        """Finish the requests whose grammars have failed, and return an output for each."""
        outputs = []
        for sequence in self.scheduler.take_failed_grammars():
            self._finish_request(sequence.request_id)
            outputs.append(EngineCoreOutput(sequence.request_id, finish_reason="grammar_failed"))
        return outputs

    def _finish_stalled(self, sequences: list[Sequence]) -> Iterator[list[EngineCoreOutput]]:
        """Finish sequences that make no progress, and yield their outputs if there are any."""
        for sequence in sequences:
            log.error(
                "A request made no progress at token %d of %d%s, and was ended. "
                "Please report this.",
                sequence.num_computed_tokens,
                len(sequence.token_ids),
                ", waiting for an image" if sequence.next_unencoded_item() else "",
            )
            self._finish_request(sequence.request_id, is_cacheable=False)
        if sequences:
            yield [
                EngineCoreOutput(sequence.request_id, finish_reason="stalled")
                for sequence in sequences
            ]

    def _finish_request(self, request_id: int, *, is_cacheable: bool = True) -> None:
        """Release all that a request holds. Every request ends here, whatever the reason."""
        sequence = self.scheduler.sequences[request_id]
        if self.kv_connector:
            self.kv_connector.request_finished(sequence, is_cacheable=is_cacheable)
        self.scheduler.finish_request(request_id, is_cacheable=is_cacheable)
        self._runner.release(request_id)
        self._structured_output.release(request_id)
        self._watchdog.reset([sequence])
        if self._unsynced and not self.has_requests:
            self.scheduler.discard(self._unsynced.batch)
            self._unsynced = None

    def _publish(self, phase: Phase, launching: _Positions | None = None) -> None:
        """Write the phase and the positions under way to the heartbeat, to diagnose a crash."""
        positions = list(self._unsynced.positions) if self._unsynced else []
        for step in self._in_flight:
            positions += step.positions
        if launching:
            positions += launching
        self._heartbeat.set_phase(phase, positions)


def _phase_of(batch: SchedulerOutput) -> Phase:
    return Phase.PREFILL if batch.has_prefill else Phase.DECODE


def _uses_async_scheduling(config: Config, model: Model, *, pools: bool) -> bool:
    """Whether to schedule asynchronously. By default that is so on an accelerator, if possible."""
    # Draft tokens are proposed from real tokens. Pipeline stages and data-parallel replicas that
    # share experts wait for each other anyway.
    if (
        config.speculative
        or config.parallel.pipeline_parallel_size > 1
        or model.parallel_state.uses_dp_with_ep
    ):
        return False
    if config.scheduler.async_scheduling is None:
        return not (model.ops.device.is_host or pools)  # A pooler waits for the device itself.
    return config.scheduler.async_scheduling
