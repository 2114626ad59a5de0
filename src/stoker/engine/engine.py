"""`Engine`: what the HTTP routes and the Python API call to run requests on the workers."""

import asyncio
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

from stoker.config import Config, LimitsConfig
from stoker.engine import threads
from stoker.engine.chat.renderer import ChatRenderer
from stoker.engine.generation_config import GenerationDefaults
from stoker.engine.incidents import IncidentLog
from stoker.engine.input_processor import InputProcessor, SeedGenerator
from stoker.engine.journal import Journal
from stoker.engine.kv_transfer.resolver import KVTransferResolver
from stoker.engine.lora.served import ServedAdapters
from stoker.engine.output_validator import OutputValidator, get_schema_check_finder
from stoker.engine.pooling.job import PoolingJob
from stoker.engine.pooling.processor import PoolingProcessor
from stoker.engine.pooling.request import ProcessedPoolingRequest
from stoker.engine.request import ProcessedRequest
from stoker.engine.request_stream import RequestStream
from stoker.engine.shared_state import SharedState
from stoker.engine.stats import QueueStats
from stoker.engine.stats_window import StatsWindow
from stoker.engine.supervisor_client import SupervisorClient
from stoker.engine.tenant import Tenants
from stoker.engine.training.control import TrainingControl
from stoker.errors import GenerationFailed, RequestError, Unavailable
from stoker.ipc.control_messages import AttachReplica, RecoveryReport, WorkerLost
from stoker.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from stoker.engine.tracing.tracer import RequestTracer

T = TypeVar("T")

LOADING_WAIT_SECONDS = 30
NUM_TEXT_THREADS = 4
NUM_BULK_THREADS = 2
TOO_MANY_REQUESTS = "max_num_queued_reqs"
TOO_MANY_TOKENS = "max_num_queued_tokens"
WAITED_TOO_LONG = "max_queue_time"
REJECTION_REASONS = (TOO_MANY_REQUESTS, TOO_MANY_TOKENS, WAITED_TOO_LONG)
# This queue limit means that one program is the only client. Its choices then run in the order
# given, which is the fastest, with no fair sharing between requests.
UNLIMITED = 2**62
# The choices after each request's first have queue limits of their own, this many times the usual.
EXTRA_CHOICES_QUEUE_FACTOR = 8

_POISON_CAUSE = "killed the model's worker repeatedly while it ran alone."


def _create_tracer(config: Config) -> "RequestTracer | None":
    if config.tracing is None:
        return None
    from stoker.engine.tracing.tracer import RequestTracer

    return RequestTracer(config.tracing, config.served_model_names[0])


class Engine:
    """Admits requests, and follows the replicas as they come and go. It runs on one event loop.

    To run a request, process it with `get_input_processor`, pass the result to `add_request`, and
    read the stream that this returns. A pooling model has `pooling_processor` and
    `add_pooling_request` instead.
    """

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer | None,
        renderer: ChatRenderer,
        defaults: GenerationDefaults,
        shared_state: SharedState,
        instance_id: int,
    ) -> None:
        self.tokenizer = tokenizer
        self.shared_state = shared_state
        self.tenants = Tenants(config.http)
        self.supervisor = SupervisorClient()
        self.training = TrainingControl(config, self.supervisor, instance_id)
        self.adapters = ServedAdapters(config, self.supervisor)
        self._config = config
        self._renderer = renderer
        self._defaults = defaults
        self._shares_fairly = config.limits.max_num_queued_reqs < UNLIMITED
        self._journal = Journal(self._fail_poison, config.parallel, shared_state, instance_id)
        self.stats = self._journal.stats
        self.incidents = IncidentLog()
        self.tracer = _create_tracer(config)
        self.stats_window = StatsWindow(
            self.stats, lambda: self.queue_stats, log_stats=config.log.log_stats
        )
        self._seeds = SeedGenerator(config.sampling.seed, instance_id)
        self._input_processor: InputProcessor | None = None
        self._pooling_processor: PoolingProcessor | None = None
        self._kv_transfer: KVTransferResolver | None = None
        self._loaded = asyncio.Event()
        self._streams: set[RequestStream | PoolingJob] = set()
        self._num_drain_delays = 0
        self._queue_timers: dict[RequestStream | PoolingJob, asyncio.TimerHandle] = {}
        self._idle = asyncio.Event()
        self.is_stopping = False  # From the signal on, while requests may still be taken.
        self._shutdown_reason: str | None = None
        self._threads = ThreadPoolExecutor(NUM_TEXT_THREADS, "text")
        self._bulk_threads = ThreadPoolExecutor(NUM_BULK_THREADS, "bulk")

    @property
    def is_healthy(self) -> bool:
        """Whether the model has loaded and the engine is not shutting down.

        It stays true while a worker is replaced: a failed liveness probe would lose every stream.
        """
        return self._input_processor is not None and self._shutdown_reason is None

    @property
    def is_loading(self) -> bool:
        return not self._loaded.is_set()

    @property
    def is_ready(self) -> bool:
        """Whether a balancer should send requests here: they would start now, and can finish."""
        is_held = self.is_stopping or self.training.not_ready_reason is not None
        return self.is_healthy and self.has_live_replica and not is_held

    @property
    def has_live_replica(self) -> bool:
        return bool(self._journal.live_replicas)

    @property
    def live_replicas(self) -> list[int]:
        return self._journal.live_replicas

    @property
    def num_unfinished_requests(self) -> int:
        return len(self._streams)

    @property
    def queue_stats(self) -> QueueStats:
        return self._journal.queue_stats

    def count_lora_requests(self) -> Counter[tuple[str, str]]:
        return self._journal.count_lora_requests()

    async def get_input_processor(self) -> InputProcessor:
        """The input processor. While the model loads, this waits up to `LOADING_WAIT_SECONDS`."""
        if self.is_loading:
            limit = self._config.limits.max_queue_seconds or LOADING_WAIT_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(self._loaded.wait(), min(limit, LOADING_WAIT_SECONDS))
        if self._shutdown_reason or self._input_processor is None:
            raise Unavailable(self._shutdown_reason or "The model is still loading.")
        return self._input_processor

    @property
    def pooling_processor(self) -> PoolingProcessor:
        """The processor of pooling requests. Ask once `get_input_processor` has returned."""
        if self._pooling_processor is None:
            if self._input_processor is None:
                raise Unavailable(self._shutdown_reason or "The model is still loading.")
            raise RequestError(
                "This model generates text, and gives no embeddings or scores.",
                "To pool its hidden states, start it with --runner pooling.",
            )
        return self._pooling_processor

    async def run_in_thread(self, work: Callable[[], T]) -> T:
        """Run work that grows with a request's size in a thread, so that it delays no stream."""
        return await threads.run_in_executor(self._threads, work)

    async def run_in_bulk_thread(self, work: Callable[[], T]) -> T:
        """The same for work of seconds, which must not take the threads that queries need."""
        return await threads.run_in_executor(self._bulk_threads, work)

    def add_request(
        self, request: ProcessedRequest, *, continued: RequestStream | None = None
    ) -> RequestStream:
        """Admit a request and submit it to a replica. Use the result as a context manager.

        A later part of a reply names the first as `continued`, which must still be open. It runs on
        the same weights, and may wait for any length of time.
        """
        self._admit(request.digests, request.prompts, request.n)
        stream = RequestStream(
            request,
            self._journal,
            self.tokenizer,
            self._on_stream_closed,
            self._make_validator(request),
            fair_share=self._shares_fairly,
            is_held=self.training.gate.would_hold(continued),
        )
        self.training.gate.add(stream, continued)
        self._on_stream_opened(stream)
        if continued is None:
            self._limit_queue_time(stream)
        return stream

    def add_pooling_request(self, request: ProcessedPoolingRequest) -> PoolingJob:
        """Admit a pooling request and submit its inputs. Use the result as a context manager."""
        self._admit(request.digests, request.prompts, n=1)
        job = PoolingJob(
            request,
            self._journal,
            self._on_stream_closed,
            fair_share=self._shares_fairly,
            is_held=self.training.gate.would_hold(),
        )
        self.training.gate.add(job)
        self._on_stream_opened(job)
        self._limit_queue_time(job)
        return job

    def check_queue_limits(self) -> None:
        """Raise `Unavailable` if the queue, summed over all API servers, is at one of its limits.

        A request counts once, with its first prompt, however many choices it has.
        """
        limits = self._config.limits
        queue = self.shared_state.total_queue_size
        if not queue.num_requests:
            return
        if queue.num_requests >= limits.max_num_queued_reqs:
            self.stats.rejections[TOO_MANY_REQUESTS] += 1
            raise Unavailable(
                f"The server holds {queue.num_requests:,} requests, "
                f"and its limit is {limits.max_num_queued_reqs:,}.",
                "Try again later.",
            )
        if queue.num_tokens >= limits.max_num_queued_tokens:
            self.stats.rejections[TOO_MANY_TOKENS] += 1
            raise Unavailable(
                f"{queue.num_tokens:,} prompt tokens are waiting, "
                f"and the limit is {limits.max_num_queued_tokens:,}.",
                "Try again later.",
            )

    async def attach_replica(
        self, message: AttachReplica, connection: socket.socket | None
    ) -> None:
        """Start using a replica whose worker has come up. With no connection, it was stopped."""
        if connection:
            await self._journal.attach_replica(message.replica, connection)
        else:
            self._journal.detach_replica(message.replica)
        if self._kv_transfer:
            self._kv_transfer.set_replica(message)
        else:
            self._kv_transfer = KVTransferResolver(
                self._config, message, self.tenants, self.stats.kv_transfer_tickets
            )
        self.incidents.record_attached(message)
        self.adapters.loader.set_model(message)
        if self._input_processor is None or self._input_processor.model_info != message.model_info:
            self._input_processor = InputProcessor(
                self._config,
                message.model_info,
                self.tokenizer,
                self._defaults,
                self._seeds,
                self._kv_transfer,
                lambda: self.training.state.num_cache_resets,
            )
            if message.model_info.pooling:
                self._pooling_processor = PoolingProcessor(
                    self._config, self._input_processor, self.tokenizer, self._renderer
                )
        self._loaded.set()

    async def handle_worker_lost(self, lost: WorkerLost) -> RecoveryReport:
        """Hand a worker's failure to the journal, and return the report for the supervisor."""
        report = await self._journal.handle_worker_lost(lost)
        self.incidents.record_lost(lost, report)
        return report

    async def drain(self, seconds: float, reason: str, delay_seconds: float = 0) -> None:
        """Refuse new requests, wait up to `seconds` for the running ones, and fail the rest.

        For the first `delay_seconds` of that time, only `is_ready` changes.
        """
        self.is_stopping = True
        if delay_seconds:
            await asyncio.sleep(delay_seconds)
        self._shutdown_reason = reason
        self._loaded.set()
        if self.training.not_ready_reason:
            self.training.gate.fail_held(Unavailable(reason))
        if self._streams or self._num_drain_delays:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), seconds - delay_seconds)
        for stream in self._streams:
            stream.fail(Unavailable(reason))

    @contextmanager
    def delay_drain(self) -> Iterator[None]:
        """Have `drain` wait for this block as it waits for a running request."""
        self._num_drain_delays += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._num_drain_delays -= 1
            self._update_idle()

    def release(self) -> None:
        """Send the last spans, and let the helper processes exit before the program does."""
        self._input_processor = self._pooling_processor = None
        if self.tracer:
            self.tracer.close()

    def _admit(self, digests: list[bytes], prompts: list[list[int]], n: int) -> None:
        """Raise unless the engine can take a request for `n` choices of each of these prompts."""
        if self._shutdown_reason:
            raise Unavailable(self._shutdown_reason)
        self.training.require_weights()
        for index, digest in enumerate(digests):
            if self._journal.poison_detector.is_rejected(digest):
                culprit = f"its input {index}" if len(digests) > 1 else "it"
                raise RequestError(
                    f"This request is refused: {culprit} {_POISON_CAUSE}", "Change it."
                )
        self.check_queue_limits()
        self._check_extra_choices_limits(prompts, n)

    def _make_validator(self, request: ProcessedRequest) -> OutputValidator | None:
        if (find_checks := get_schema_check_finder(request)) is None:
            return None
        if self._input_processor is None:
            raise Unavailable("The engine has been shut down.")
        assert self.tokenizer  # The input processor takes no constraint without one.
        structured_output = self._input_processor.structured_output
        return OutputValidator(
            request, find_checks, structured_output, self.tokenizer, self.run_in_thread
        )

    def _on_stream_opened(self, stream: RequestStream | PoolingJob) -> None:
        self._streams.add(stream)
        self._idle.clear()
        self.stats_window.start_sampling()
        if self.tracer:
            self.tracer.on_opened(stream)

    def _on_stream_closed(self, stream: RequestStream | PoolingJob) -> None:
        self._streams.discard(stream)
        self.training.gate.remove(stream)
        if timer := self._queue_timers.pop(stream, None):
            timer.cancel()
        if self.tracer:
            self.tracer.on_closed(stream)
        self._update_idle()

    def _update_idle(self) -> None:
        if not (self._streams or self._num_drain_delays):
            self._idle.set()

    def _limit_queue_time(self, stream: RequestStream | PoolingJob) -> None:
        if seconds := self._config.limits.max_queue_seconds:
            loop = asyncio.get_running_loop()
            self._queue_timers[stream] = loop.call_later(seconds, self._fail_if_waiting, stream)

    def _fail_if_waiting(self, stream: RequestStream | PoolingJob) -> None:
        if not stream.has_started:
            self.stats.rejections[WAITED_TOO_LONG] += 1
            seconds = self._config.limits.max_queue_seconds
            cause = f"The request did not begin to run within the server's limit of {seconds:g} s."
            stream.fail(Unavailable(cause, "Try again later."))

    def _fail_poison(self, digest: bytes) -> None:
        for stream in self._streams:
            digests = stream.request.digests
            if digest in digests:
                culprit = f"Input {digests.index(digest)}" if len(digests) > 1 else "This request"
                stream.fail(GenerationFailed(f"{culprit} {_POISON_CAUSE}"))

    def _check_extra_choices_limits(self, prompts: list[list[int]], n: int) -> None:
        """Raise `Unavailable` if the choices after the request's first do not fit in the queue.

        A request may take half of the room that is left, so the largest are refused first.
        """
        num_choices = n * len(prompts) - 1
        if not num_choices:
            return
        queue = self.shared_state.total_queue_size
        if not queue.num_extra_choices:
            return
        num_tokens = n * sum(map(len, prompts)) - len(prompts[0])
        limits = self._config.limits
        default = LimitsConfig()
        max_requests = max(limits.max_num_queued_reqs, default.max_num_queued_reqs)
        max_tokens = max(limits.max_num_queued_tokens, default.max_num_queued_tokens)
        for reason, noun, queued, wanted, limit in (
            (TOO_MANY_REQUESTS, "choices", queue.num_extra_choices, num_choices, max_requests),
            (TOO_MANY_TOKENS, "prompt tokens", queue.num_extra_tokens, num_tokens, max_tokens),
        ):
            if queued + 2 * wanted > EXTRA_CHOICES_QUEUE_FACTOR * limit:
                self.stats.rejections[reason] += 1
                raise Unavailable(
                    f"Requests with several choices hold {queued:,} {noun}, which leaves no room "
                    f"for {wanted:,} more.",
                    "Try again later, or with a smaller n or fewer prompts.",
                )
