"""The journal: every unfinished sequence, with its prompt, sampling settings and output so far.

It is the only request state that matters, since a worker holds nothing that cannot be rebuilt from
it. When a worker dies, its requests are resubmitted from here and continue with the same tokens:
see `Journal.handle_worker_lost` and `Journal.attach_replica`.
"""

import asyncio
import itertools
import socket
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

from stoker.config import ParallelConfig
from stoker.engine.lora.adapter import Adapter
from stoker.engine.poison import MAX_REMEMBERED, PoisonDetector, SequenceKey
from stoker.engine.router import ReplicaRouter
from stoker.engine.shared_state import QueueSize, SharedState
from stoker.engine.stats import EngineStats, QueueStats, RequestStats
from stoker.ipc.channel import FrameDecoder, encode_frame
from stoker.ipc.control_messages import RecoveryReport, WorkerLost
from stoker.ipc.engine_messages import (
    INSTANCE_ID_SHIFT,
    AbortRequests,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    FromEngineCore,
    KVTransfer,
    MultiModalItem,
    RequestsStarted,
    ResolvedPooling,
    ResolvedSampling,
    SchedulerStats,
    SiblingRequest,
    ToEngineCore,
)
from stoker.ipc.lora_messages import AdapterPart, FetchAdapterPart

LAST_OUTPUTS_SECONDS = 0.2  # How long to keep reading from a worker that was reported lost.


@dataclass(eq=False, slots=True)
class JournalEntry:
    """One choice of a request, with all that a worker needs to start it or continue it."""

    prompt: list[int]
    sampling: ResolvedSampling
    digest: bytes
    cache_salt: str | None
    priority: int
    on_output: Callable[[EngineCoreOutput], None]
    stats: RequestStats
    mm_items: list[MultiModalItem] = field(default_factory=list)
    group_id: int | None = None  # Equal for choices that count as one request. None: it is its own.
    prompt_id: int | None = None  # Equal for the choices of a prompt, which differ only in seed.
    is_extra_choice: bool = False  # It is in a group, and not the first there.
    pooling: ResolvedPooling | None = None  # If set, it is one input of a pooling request.
    kv_transfer: KVTransfer | None = None
    adapter: Adapter | None = None
    output_token_ids: list[int] = field(default_factory=list)
    num_prompt_logprobs: int = 0  # How many have been received.
    on_start: Callable[[], None] | None = None  # Called only under --max-queue-time.
    is_finished: bool = False
    is_held: bool = False  # If so, it counts as waiting, but no worker gets it.
    request_id: int | None = None  # Its id at the worker. None while it is not submitted.
    replica: int = 0

    @property
    def num_queued_tokens(self) -> int:
        """What it counts towards --max-num-queued-tokens: its prompt, until it has output."""
        return 0 if self.output_token_ids else len(self.prompt)

    @property
    def key(self) -> SequenceKey:
        depends_on_seed = self.output_token_ids and self.sampling.temperature
        return SequenceKey(self.digest, self.sampling.seed if depends_on_seed else None)


class _Withdrawn(NamedTuple):
    """What is remembered of a withdrawn entry, which a worker may still compute or crash on."""

    key: SequenceKey
    stats: RequestStats


class _ReplicaConnection(asyncio.Protocol):
    """The API server's end of its socket to a replica's driver worker."""

    def __init__(
        self,
        on_outputs: Callable[[EngineCoreOutputs], None],
        on_started: Callable[[RequestsStarted], None],
        get_adapter_part: Callable[[FetchAdapterPart], AdapterPart | None],
    ) -> None:
        self.closed = asyncio.Event()
        self._on_outputs = on_outputs
        self._on_started = on_started
        self._get_adapter_part = get_adapter_part
        self._decoder = FrameDecoder[FromEngineCore](FromEngineCore)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.feed(data):
            if isinstance(message, RequestsStarted):
                self._on_started(message)
            elif isinstance(message, FetchAdapterPart):
                if part := self._get_adapter_part(message):
                    self.send(encode_frame(part))
            else:
                self._on_outputs(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def send(self, data: bytes | bytearray) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)

    async def close(self) -> None:
        """Read a dead worker's last outputs, and then close, in case it has not really exited."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.closed.wait(), LAST_OUTPUTS_SECONDS)
        self.abort()

    def abort(self) -> None:
        self._transport.abort()


@dataclass(eq=False)
class _ReplicaState:
    """What the journal knows of one data-parallel replica."""

    connection: _ReplicaConnection | None = None
    num_entries: int = 0
    scheduler_stats: SchedulerStats = field(default_factory=SchedulerStats)  # From its latest step.
    made_progress: bool = False  # Whether its current worker has sent any output.
    resumes_soon: bool = False  # As in the last WorkerLost.

    @property
    def is_up(self) -> bool:
        return self.connection is not None and not self.connection.closed.is_set()


class Journal:
    """Sends entries to replicas, records their outputs, and resubmits them after a crash."""

    def __init__(
        self,
        on_poison: Callable[[bytes], None],
        parallel_config: ParallelConfig,
        shared_state: SharedState,
        instance_id: int = 0,
    ) -> None:
        """`on_poison` is called with the digest of a request that is found to crash workers."""
        self.poison_detector = PoisonDetector(shared_state)
        self.stats = EngineStats()
        self._on_poison = on_poison
        self._parallel_config = parallel_config
        self._shared_state = shared_state
        self._entries: dict[int, JournalEntry] = {}  # By request id.
        self._withdrawn: OrderedDict[int, _Withdrawn] = OrderedDict()
        self._ids = itertools.count(instance_id << INSTANCE_ID_SHIFT)
        self._replicas = [_ReplicaState() for _ in range(parallel_config.data_parallel_size)]
        self._router = ReplicaRouter(shared_state.prefix_table)
        self._group_sizes = Counter[int]()
        self._num_grouped = 0  # The sum of the group sizes.
        self._num_queued_tokens = 0  # Of first choices.
        self._num_extra_queued_tokens = 0

    @property
    def live_replicas(self) -> list[int]:
        return [index for index, replica in enumerate(self._replicas) if replica.is_up]

    @property
    def queue_stats(self) -> QueueStats:
        """Running and waiting sequences now. Those of a dead replica count as waiting."""
        busy = [replica for replica in self._replicas if replica.is_up and replica.num_entries]
        # A replica's statistics are one step old, and may count entries that have since left.
        running = sum(min(each.scheduler_stats.num_running_reqs, each.num_entries) for each in busy)
        usage = sum(each.scheduler_stats.kv_cache_usage for each in busy) / len(self._replicas)
        return QueueStats(running, len(self._entries) - running, usage)

    def count_lora_requests(self) -> Counter[tuple[str, str]]:
        """The sequences by adapter name and state. One is waiting until its first token."""
        return Counter(
            (entry.adapter.name, "running" if entry.output_token_ids else "waiting")
            for entry in self._entries.values()
            if entry.adapter
        )

    def new_id(self) -> int:
        """An id for a group or a prompt, unique among all API servers."""
        return next(self._ids)

    def submit(self, entries: Iterable[JournalEntry]) -> None:
        """Start new entries, or resume withdrawn ones. Running and finished ones are skipped."""
        submitted = []
        for entry in entries:
            if entry.request_id is None and not entry.is_finished:
                # A new id each time, so that outputs still on their way are not recorded twice.
                entry.request_id = next(self._ids)
                entry.replica = self._choose_replica(entry)
                self._entries[entry.request_id] = entry
                self._replicas[entry.replica].num_entries += 1
                self._count_queued_tokens(entry, +1)
                self._count_in_group(entry, +1)
                submitted.append(entry)
        self._publish_queue_size()
        self._send_requests(submitted)

    def withdraw(self, entries: Iterable[JournalEntry]) -> None:
        """Abort entries at their workers. They keep their output, and may be submitted again."""
        ids_by_replica: dict[int, list[int]] = defaultdict(list)
        for entry in entries:
            if entry.request_id is not None:
                if not entry.is_held:
                    ids_by_replica[entry.replica].append(entry.request_id)
                    self._withdrawn[entry.request_id] = _Withdrawn(entry.key, entry.stats)
                self._count_queued_tokens(entry, -1)
                self._remove(entry.request_id)
        while len(self._withdrawn) > MAX_REMEMBERED:
            self._withdrawn.popitem(last=False)
        self._publish_queue_size()
        self._send([(index, AbortRequests(ids)) for index, ids in ids_by_replica.items()])

    def set_held(self, entries: list[JournalEntry], is_held: bool) -> None:
        """Take entries from their workers, or let them go on from where they were."""
        submitted = [entry for entry in entries if entry.request_id is not None]
        self.withdraw(submitted)
        for entry in entries:
            entry.is_held = is_held
        self.submit(submitted)

    def detach_replica(self, index: int) -> None:
        """Disconnect from a replica whose workers were stopped on purpose, while nothing ran."""
        replica = self._replicas[index]
        if replica.connection:
            replica.connection.abort()
        replica.connection = None
        replica.resumes_soon = replica.made_progress = False

    async def handle_worker_lost(self, lost: WorkerLost) -> RecoveryReport:
        """Look for a poison request, and resubmit a dead worker's requests to other replicas.

        Requests that have nowhere to go, or whose KV cache is kept, wait for `attach_replica`.
        """
        dead = [self._replicas[index] for index in lost.replicas]
        await asyncio.gather(*(each.connection.close() for each in dead if each.connection))
        made_progress = any(replica.made_progress for replica in dead)
        for replica in dead:
            replica.connection = None
            replica.resumes_soon = lost.resumes_soon
            replica.made_progress = False

        keys = {request_id: withdrawn.key for request_id, withdrawn in self._withdrawn.items()}
        keys |= {request_id: entry.key for request_id, entry in self._entries.items()}
        diagnosis = self.poison_detector.diagnose(
            [
                (keys[each.request_id], each.start, each.stop)
                for each in lost.in_flight
                if each.request_id in keys
            ],
            was_isolated=len(lost.in_flight) == 1,
            is_external=lost.is_external,
        )
        if diagnosis.poison_digest:
            self._on_poison(diagnosis.poison_digest)

        orphans = [entry for entry in self._entries.values() if entry.replica in lost.replicas]
        for entry in orphans:
            if on_event := entry.stats.on_event:
                on_event("recovery", {"stoker.reason": lost.kind, "stoker.rank": lost.rank})
        if self.live_replicas and not lost.resumes_soon:
            self._resubmit_to_live_replicas(orphans, lost)
        return RecoveryReport(
            num_resumed=len(orphans),
            num_suspects=sum(
                1 for entry in orphans if self.poison_detector.should_isolate(entry.key)
            ),
            rejected_poison=diagnosis.poison_digest is not None,
            made_progress=made_progress or diagnosis.made_progress,
            narrowed_suspects=diagnosis.narrowed_suspects,
        )

    async def attach_replica(self, index: int, connection: socket.socket) -> None:
        """Connect to a replica's new worker, and resubmit the requests that wait for one."""
        replica = self._replicas[index]
        replica.scheduler_stats = SchedulerStats()
        _, replica.connection = await asyncio.get_running_loop().connect_accepted_socket(
            lambda: _ReplicaConnection(
                partial(self._on_outputs, replica), self._on_started, self._get_adapter_part
            ),
            connection,
        )
        self._resubmit_to_new_worker(index)

    def _resubmit_to_live_replicas(self, orphans: list[JournalEntry], lost: WorkerLost) -> None:
        """Move a dead worker's requests to the replicas that are still up.

        Those that were in the step that crashed wait for the replacement worker, so that a poison
        request cannot take down a second replica.
        """
        suspect_ids = set() if lost.is_external else {each.request_id for each in lost.in_flight}
        moved = [entry for entry in orphans if entry.request_id not in suspect_ids]
        for entry in moved:
            self._move(entry, self._choose_replica(entry))
        self._send_requests(moved)

    def _resubmit_to_new_worker(self, index: int) -> None:
        """Send a new worker its replica's requests, and those of any replica that is still down."""
        # Under DP with EP the replicas restart together, so each keeps its own requests.
        may_take_others = not self._parallel_config.uses_dp_with_ep
        moved = []
        for entry in self._entries.values():
            replica = self._replicas[entry.replica]
            is_stranded = replica.connection is None and not replica.resumes_soon
            if entry.replica == index or (is_stranded and may_take_others):
                self._move(entry, index)
                moved.append(entry)
        self._send_requests(moved)

    def _choose_replica(self, entry: JournalEntry) -> int:
        if len(self._replicas) == 1:
            return 0
        candidates = self.live_replicas or range(len(self._replicas))
        loads = {index: self._replicas[index].num_entries for index in candidates}
        adapter_digest = entry.adapter.digest if entry.adapter else b""
        return self._router.choose(entry.prompt, entry.cache_salt, loads, adapter_digest)

    def _move(self, entry: JournalEntry, index: int) -> None:
        self._replicas[entry.replica].num_entries -= 1
        self._replicas[index].num_entries += 1
        entry.replica = index

    def _remove(self, request_id: int) -> None:
        entry = self._entries.pop(request_id)
        self._replicas[entry.replica].num_entries -= 1
        self._count_in_group(entry, -1)
        entry.request_id = None

    def _count_queued_tokens(self, entry: JournalEntry, sign: int) -> None:
        if entry.is_extra_choice:
            self._num_extra_queued_tokens += sign * entry.num_queued_tokens
        else:
            self._num_queued_tokens += sign * entry.num_queued_tokens

    def _count_in_group(self, entry: JournalEntry, sign: int) -> None:
        if entry.group_id is not None:
            self._num_grouped += sign
            self._group_sizes[entry.group_id] += sign
            if not self._group_sizes[entry.group_id]:
                del self._group_sizes[entry.group_id]

    def _publish_queue_size(self) -> None:
        """Tell the other API servers, since the queue limits apply to all of them together."""
        num_extra_choices = self._num_grouped - len(self._group_sizes)
        self._shared_state.publish_queue_size(
            QueueSize(
                num_requests=len(self._entries) - num_extra_choices,
                num_tokens=self._num_queued_tokens,
                num_extra_choices=num_extra_choices,
                num_extra_tokens=self._num_extra_queued_tokens,
            )
        )

    def _on_started(self, message: RequestsStarted) -> None:
        for request_id in message.request_ids:
            if (entry := self._entries.get(request_id)) and entry.on_start:
                entry.on_start()

    def _get_adapter_part(self, fetch: FetchAdapterPart) -> AdapterPart | None:
        entry = self._entries.get(fetch.request_id)
        return entry.adapter.content.get_part(fetch.index) if entry and entry.adapter else None

    def _on_outputs(self, replica: _ReplicaState, step: EngineCoreOutputs) -> None:
        replica.scheduler_stats = step.scheduler_stats
        if step.outputs:
            replica.made_progress = True
        self.stats.record_step(step.scheduler_stats, self._find_request_stats)
        for output in step.outputs:
            self._record_output(output)
        self._publish_queue_size()

    def _find_request_stats(self, request_id: int) -> RequestStats | None:
        if entry := self._entries.get(request_id):
            return entry.stats
        if withdrawn := self._withdrawn.get(request_id):
            return withdrawn.stats
        return None

    def _record_output(self, output: EngineCoreOutput) -> None:
        entry = self._entries.get(output.request_id)
        if entry is None:
            return
        if output.new_token_id is not None or output.finish_reason:
            self._count_queued_tokens(entry, -1)
            position = len(entry.prompt) + len(entry.output_token_ids)
            self.poison_detector.record_progress(entry.key, position)
        if output.new_token_id is not None:
            entry.output_token_ids.append(output.new_token_id)
        entry.num_prompt_logprobs += len(output.prompt_logprobs or ())
        if output.finish_reason:
            self._remove(output.request_id)
            entry.is_finished = True
        entry.on_output(output)

    def _send_requests(self, entries: Iterable[JournalEntry]) -> None:
        """Send entries to their replicas. A prompt's choices share a message, and so its tokens."""
        requests: dict[tuple[int, int], EngineCoreRequest] = {}  # By replica and prompt.
        for entry in entries:
            if entry.is_held:
                continue
            assert entry.request_id is not None
            prompt_id = entry.request_id if entry.prompt_id is None else entry.prompt_id
            if request := requests.get((entry.replica, prompt_id)):
                sibling = SiblingRequest(
                    entry.request_id,
                    entry.sampling.seed,
                    entry.output_token_ids,
                    entry.num_prompt_logprobs,
                    self.poison_detector.should_isolate(entry.key),
                )
                request.siblings.append(sibling)
            else:
                requests[entry.replica, prompt_id] = self._make_request(entry)
        self._send((replica, request) for (replica, _), request in requests.items())

    def _make_request(self, entry: JournalEntry) -> EngineCoreRequest:
        assert entry.request_id is not None
        return EngineCoreRequest(
            request_id=entry.request_id,
            all_token_ids=entry.prompt + entry.output_token_ids,
            num_prompt_tokens=len(entry.prompt),
            sampling=entry.sampling,
            cache_salt=entry.cache_salt,
            priority=entry.priority,
            num_prompt_logprobs_sent=entry.num_prompt_logprobs,
            isolated=self.poison_detector.should_isolate(entry.key),
            mm_items=entry.mm_items,
            group_id=entry.group_id,
            pooling=entry.pooling,
            kv_transfer=entry.kv_transfer,
            adapter=entry.adapter.ref if entry.adapter else None,
        )

    def _send(self, messages: Iterable[tuple[int, ToEngineCore]]) -> None:
        """Send each replica its messages in one write, so that the requests start in one step."""
        frames_by_replica: dict[int, list[bytearray]] = defaultdict(list)
        for index, message in messages:
            frames_by_replica[index].append(encode_frame(message))
        for index, frames in frames_by_replica.items():
            if connection := self._replicas[index].connection:
                connection.send(b"".join(frames))
