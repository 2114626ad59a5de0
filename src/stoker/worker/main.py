"""The main loop of a worker process. It keeps no state that matters, so it may die at any time."""

import signal
import socket
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from msgspec import structs

from stoker import system
from stoker.ipc.channel import BufferedChannel, Channel, ChannelClosed, wait_readable
from stoker.ipc.child import SupervisorLink
from stoker.ipc.control_messages import InitGroups, PassFd, Peer, RendezvousSet, WorkerReady
from stoker.ipc.engine_messages import (
    INSTANCE_ID_SHIFT,
    EngineCoreOutput,
    EngineCoreOutputs,
    RequestsStarted,
    SchedulerStats,
    ToEngineCore,
)
from stoker.ipc.heartbeat import IDLE_TICK_SECONDS, Heartbeat, Phase
from stoker.ipc.lora_messages import FetchAdapterPart
from stoker.kv_events.reporter import CacheReporter
from stoker.ops.interface.communicator import GroupRendezvous
from stoker.scheduler.block_record import BlockRecord
from stoker.worker.core_interface import Core
from stoker.worker.forward_runner import ForwardRunner
from stoker.worker.kv_cache_memory import KVCacheMemory
from stoker.worker.kv_connector.worker import KVConnectorWorker
from stoker.worker.ranks import LoadBlocks, RankChannels, RankCommand, SaveBlocks
from stoker.worker.setup import WorkerSetup


class KeptCache(NamedTuple):
    """The KV cache that outlives a worker, and the record of what it holds."""

    record: BlockRecord
    memory: KVCacheMemory | None  # None on an accelerator, unless this process has mapped it.


class ClientConnections:
    """The driver's connections to the API servers. One that stalls or dies holds up no other."""

    def __init__(self, core: Core) -> None:
        self.channels: dict[
            int, BufferedChannel[ToEngineCore]
        ] = {}  # By the API server's instance id.
        self._core = core
        self._announced_ids: set[int] = set()

    def connect(self, instance_id: int, fd: int) -> None:
        self.channels[instance_id] = BufferedChannel(socket.socket(fileno=fd), ToEngineCore)

    def receive_requests(self, readable_fds: set[int]) -> None:
        """Hand new messages to the engine core, and abort the requests of a dead API server."""
        for instance_id, channel in list(self.channels.items()):
            if channel.fileno() not in readable_fds:
                continue
            try:
                for message in channel.receive_whole_messages():
                    self._core.handle_message(message)
            except ChannelClosed:
                self.channels.pop(instance_id).close()
                orphans = [
                    i for i in self._core.request_ids if i >> INSTANCE_ID_SHIFT == instance_id
                ]
                self._core.abort_requests(orphans)

    def announce_starts(self, running_ids: list[int]) -> None:
        """Name the requests that have just begun to run, as their step may outlast their limit."""
        started: dict[int, list[int]] = defaultdict(list)
        for request_id in running_ids:
            if request_id not in self._announced_ids:
                started[request_id >> INSTANCE_ID_SHIFT].append(request_id)
        self._announced_ids = set(running_ids)
        for instance_id, request_ids in started.items():
            if channel := self.channels.get(instance_id):
                channel.send_nowait(RequestsStarted(request_ids))

    def fetch_adapter_part(self, request: FetchAdapterPart) -> None:
        if channel := self.channels.get(request.request_id >> INSTANCE_ID_SHIFT):
            channel.send_nowait(request)

    def send_outputs(self, outputs: list[EngineCoreOutput]) -> None:
        """Send each API server the outputs and the statistics of its own requests."""
        stats = self._core.make_stats()
        stats.prefill_seconds = stats.step_seconds
        if len(self.channels) == 1:
            messages = dict.fromkeys(self.channels, EngineCoreOutputs(outputs, stats))
        else:
            messages = self._divide(outputs, stats)
        for instance_id, message in messages.items():
            if channel := self.channels.get(instance_id):
                channel.send_nowait(message)

    def _divide(
        self, outputs: list[EngineCoreOutput], stats: SchedulerStats
    ) -> dict[int, EngineCoreOutputs]:
        """Make a message for each API server that a step concerns, by its instance id."""
        messages: dict[int, EngineCoreOutputs] = defaultdict(
            lambda: EngineCoreOutputs(
                [],
                SchedulerStats(
                    stats.num_running_reqs, stats.num_waiting_reqs, stats.kv_cache_usage
                ),
            )
        )
        for output in outputs:
            messages[output.request_id >> INSTANCE_ID_SHIFT].outputs.append(output)
        for request_id in stats.started_ids:
            messages[request_id >> INSTANCE_ID_SHIFT].scheduler_stats.started_ids.append(request_id)
        for request_id in stats.preempted_ids:
            messages[request_id >> INSTANCE_ID_SHIFT].scheduler_stats.preempted_ids.append(
                request_id
            )
        for prefill in stats.prefill_chunks:
            messages[prefill.request_id >> INSTANCE_ID_SHIFT].scheduler_stats.prefill_chunks.append(
                prefill
            )
        # Only one API server gets the totals of the step, so that their metrics add up.
        if self.channels:
            counter_id = next(i for i in (*messages, *self.channels) if i in self.channels)
            own = messages[counter_id].scheduler_stats
            messages[counter_id].scheduler_stats = structs.replace(
                stats,
                started_ids=own.started_ids,
                prefill_chunks=own.prefill_chunks,
                preempted_ids=own.preempted_ids,
            )
        num_running = Counter(each >> INSTANCE_ID_SHIFT for each in self._core.running_ids)
        for instance_id, message in messages.items():
            message.scheduler_stats.num_running_reqs = num_running[instance_id]
            message.scheduler_stats.prefill_seconds = stats.prefill_seconds
        return messages


def run_worker(
    setup: WorkerSetup, attach: Callable[[Heartbeat], KeptCache], link: SupervisorLink
) -> None:
    """The main function of a forked worker. `attach` gets it the memory that outlives workers."""
    signal.set_wakeup_fd(-1)
    system.set_process_name("stoker-worker")
    system.raise_open_file_limit()
    system.prefer_oom_kill()
    link.heartbeat.set_phase(Phase.WARMING_UP)
    try:
        _start_and_run(setup, attach(link.heartbeat), link)
    except ChannelClosed:
        # Another rank has died. This one stays, so that the supervisor reports only that death.
        with link.heartbeat.waiting_for(range(setup.config.parallel.world_size_across_dp)):
            while True:
                link.heartbeat.tick_waiting()
                link.control.wait(IDLE_TICK_SECONDS)
                link.control.receive_pending()
    except Exception as error:
        if setup.model.ops.device.is_out_of_memory(error):
            cause, _, _advice = str(error).partition(". If ")
            raise MemoryError(cause) from error
        raise


def _start_and_run(setup: WorkerSetup, cache: KeptCache, link: SupervisorLink) -> NoReturn:
    setup.initialize_cache(link.heartbeat, cache.memory)
    ready = WorkerReady(is_cache_kept=cache.memory is not None)
    channels, init = _init_distributed(setup, link)
    kv_worker = setup.make_kv_worker(init.kv_digests, channels)
    if not channels.rank_info.is_driver:
        link.control.send(ready)
        _run_follower_loop(setup.make_forward_runner(channels), kv_worker, channels, link)
    core = setup.make_engine_core(link.heartbeat, channels, kv_worker, cache.record)
    # The token budget is halved for each earlier worker that ran out of device memory.
    core.lower_token_budget(setup.plan.max_num_batched_tokens >> init.num_ooms)
    core.warm_up()
    reporter = None
    if events := setup.config.kv_events:
        reporter = CacheReporter(core.block_pools, setup.plan, events.max_queue_size)
    link.control.send(ready)
    clients = ClientConnections(core)
    core.fetch_adapter_part = clients.fetch_adapter_part
    if setup.config.limits.max_queue_seconds:
        core.on_scheduled = clients.announce_starts
    _run_busy_loop(core, clients, kv_worker, reporter, channels, link)


def _init_distributed(setup: WorkerSetup, link: SupervisorLink) -> tuple[RankChannels, InitGroups]:
    """Receive the connections to the other ranks, and create the communicators."""
    parallel_state = setup.model.parallel_state
    rank_info = parallel_state.rank_info
    control = link.control
    channels: dict[int, BufferedChannel[RankCommand]] = {}
    shm_fds: dict[Peer, int] = {}
    while isinstance(message := control.receive(), PassFd):
        fd = control.take_fd()
        if message.peer == Peer.RANK:
            channels[message.peer_id] = BufferedChannel(socket.socket(fileno=fd), RankCommand)
        else:
            shm_fds[message.peer] = fd
    assert isinstance(message, InitGroups), message
    store: dict[str, bytes] = {}  # The rendezvous store, which the supervisor relays.

    def store_get(key: str) -> bytes:
        while key not in store:
            store.update(
                (m.key, m.value) for m in control.receive_pending() if isinstance(m, RendezvousSet)
            )
            link.heartbeat.tick_waiting()
            control.wait(0 if key in store else IDLE_TICK_SECONDS)
        return store[key]

    def rendezvous(group: Peer, ranks: range) -> GroupRendezvous:
        return GroupRendezvous(
            ranks,
            rank_info.rank,
            shm_fds.get(group),
            shares_cores=setup.shares_cores,
            address=setup.placement.address,
            store_set=lambda key, value: control.send(RendezvousSet(key, value)),
            store_get=store_get,
        )

    ops = setup.model.ops
    if len(rank_info.tp_group) > 1:
        parallel_state.tp_group = ops.create_communicator(
            rendezvous(Peer.TP_GROUP, rank_info.tp_group)
        )
    if parallel_state.uses_dp_with_ep:
        parallel_state.ep_group = ops.create_communicator(
            rendezvous(Peer.EP_GROUP, range(rank_info.parallel_config.world_size_across_dp))
        )
    return RankChannels(rank_info, link.heartbeat, channels), message


def _run_follower_loop(
    forward: ForwardRunner,
    kv_worker: KVConnectorWorker | None,
    channels: RankChannels,
    link: SupervisorLink,
) -> NoReturn:
    """The loop of every rank but the driver: execute the commands that arrive."""
    while True:
        command = channels.next_command()
        if command and not isinstance(command, SaveBlocks | LoadBlocks):
            forward.execute_command(command, channels)
        elif kv_worker:
            _accept_connections(link, kv_worker)
            if isinstance(command, SaveBlocks):
                kv_worker.save(command)
            elif isinstance(command, LoadBlocks):
                kv_worker.load(command)
            kv_worker.flush()
            link.heartbeat.tick()


def _run_busy_loop(
    core: Core,
    clients: ClientConnections,
    kv_worker: KVConnectorWorker | None,
    reporter: CacheReporter | None,
    channels: RankChannels,
    link: SupervisorLink,
) -> NoReturn:
    """The driver's loop: receive requests, step, and send the outputs."""
    readable_fds: set[int] = set()
    while True:
        had_requests = core.has_requests
        if link.control.fileno() in readable_fds:
            _accept_connections(link, kv_worker, clients, reporter)
        clients.receive_requests(readable_fds)
        if core.kv_connector:
            core.kv_connector.poll_store()
        if core.has_requests:
            for outputs in core.step():
                clients.send_outputs(outputs)
        elif had_requests:  # The last request was aborted, and the statistics must show that.
            clients.send_outputs([])
        else:
            core.idle()
        if reporter:
            reporter.report()
        timeout = 0 if channels.has_dp_sync else min(core.idle_timeout, IDLE_TICK_SECONDS)
        if timeout:
            link.heartbeat.set_phase(Phase.WAITING)
        sources: list[Channel[Any] | socket.socket] = [link.control, *clients.channels.values()]
        if kv_worker and kv_worker.client:
            sources.append(kv_worker.client.wakeup_socket)
        readable_fds = wait_readable([*sources, *channels.dp_channels], timeout)


def _accept_connections(
    link: SupervisorLink,
    kv_worker: KVConnectorWorker | None,
    clients: ClientConnections | None = None,
    reporter: CacheReporter | None = None,
) -> None:
    """Take up the sockets that the supervisor has passed."""
    for message in link.control.receive_pending():
        if not isinstance(message, PassFd):
            continue
        if message.peer == Peer.KV_STORE and kv_worker:
            kv_worker.connect(socket.socket(fileno=link.control.take_fd()))
        elif message.peer == Peer.EVENT_PUBLISHER and reporter:
            reporter.connect(socket.socket(fileno=link.control.take_fd()))
        elif clients:
            clients.connect(message.peer_id, link.control.take_fd())
