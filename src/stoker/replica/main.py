"""The main loop of a worker process. It keeps no state that matters, so it may die at any time."""

import signal
import socket
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, NoReturn

from msgspec import structs

from stoker import system
from stoker.channel import Channel, Closed, Courier, wait_for
from stoker.child import Link
from stoker.control import Announce, Meet, Ready, Wire
from stoker.ipc.control_messages import Peer
from stoker.messages import FRONT_SHIFT, Output, Stepped, ToReplica, Work
from stoker.ops.interface.groups import Meeting
from stoker.pulse import IDLE_TICK_SECONDS, Phase, Pulse
from stoker.replica.engine_core import EngineCore
from stoker.replica.forward_runner import ForwardRunner
from stoker.replica.kv_connector.worker import KVConnectorWorker
from stoker.replica.ranks import LoadBlocks, RankChannels, RankCommand, SaveBlocks
from stoker.replica.startup import Prepared


class ClientConnections:
    """The driver's connections to the API servers. One that stalls or dies holds up no other."""

    def __init__(self, core: EngineCore) -> None:
        self.channels: dict[int, Courier[ToReplica]] = {}  # By the API server's instance id.
        self._core = core

    def connect(self, instance_id: int, fd: int) -> None:
        self.channels[instance_id] = Courier(socket.socket(fileno=fd), ToReplica)

    def receive_requests(self, readable_fds: set[int]) -> None:
        """Hand new messages to the engine core, and abort the requests of a dead API server."""
        for instance_id, channel in list(self.channels.items()):
            if channel.fileno() not in readable_fds:
                continue
            try:
                for message in channel.pending():
                    self._core.take(message)
            except Closed:
                self.channels.pop(instance_id).close()
                orphans = [i for i in self._core.request_ids if i >> FRONT_SHIFT == instance_id]
                self._core.abort_requests(orphans)

    def send_outputs(self, outputs: list[Output]) -> None:
        """Send each API server the outputs and the statistics of its own requests."""
        scheduler = self._core.scheduler
        stats = self._core.report()
        messages: dict[int, Stepped] = defaultdict(
            lambda: Stepped([], Work(stats.running, stats.waiting, stats.cache_usage))
        )
        for output in outputs:
            messages[output.id >> FRONT_SHIFT].outputs.append(output)
        for request_id in stats.started:
            messages[request_id >> FRONT_SHIFT].work.started.append(request_id)
        for request_id in scheduler.take_preempted_ids():
            messages[request_id >> FRONT_SHIFT].work.preempted.append(request_id)
        for prefill in stats.prefills:
            messages[prefill.id >> FRONT_SHIFT].work.prefills.append(prefill)
        # Only one API server gets the totals of the step, so that their metrics add up.
        if self.channels:
            counter_id = next(i for i in (*messages, *self.channels) if i in self.channels)
            own = messages[counter_id].work
            messages[counter_id].work = structs.replace(
                stats, started=own.started, prefills=own.prefills, preempted=own.preempted
            )
        num_running = Counter(each.request_id >> FRONT_SHIFT for each in scheduler.running)
        for instance_id, message in messages.items():
            message.work.running = num_running[instance_id]
            message.work.prefill_seconds = stats.seconds
            if channel := self.channels.get(instance_id):
                channel.post(message)


def run_worker(setup: Prepared, attach_weights: Callable[[Pulse], None] | None, link: Link) -> None:
    """The main function of a forked worker. On an accelerator, it first attaches the weights."""
    signal.set_wakeup_fd(-1)
    system.name_process("stoker-worker")
    system.allow_many_files()
    system.volunteer_for_oom_kill()
    link.pulse.enter(Phase.WARMING_UP)
    try:
        if attach_weights:
            attach_weights(link.pulse)
        _start_and_run(setup, link)
    except Closed:
        # Another rank has died. This one stays, so that the supervisor reports only that death.
        with link.pulse.awaiting(range(setup.config.parallel.ranks)):
            while True:
                link.pulse.be_patient()
                link.control.wait(IDLE_TICK_SECONDS)
                link.control.pending()
    except Exception as error:
        if setup.model.ops.card.is_out_of_memory(error):
            cause, _, _advice = str(error).partition(". If ")
            raise MemoryError(cause) from error
        raise


def _start_and_run(setup: Prepared, link: Link) -> NoReturn:
    setup.open_caches(link.pulse)
    channels, init = _init_distributed(setup, link)
    kv_worker = setup.make_kv_worker(init.digests, channels)
    if not channels.rank_info.leads:
        link.control.send(Ready())
        _run_follower_loop(setup.runner(channels), kv_worker, channels, link)
    core = setup.lead(link.pulse, channels, kv_worker)
    # The token budget is halved for each earlier worker that ran out of device memory.
    core.lower_token_budget(setup.plan.step_tokens >> init.shortages)
    core.warm_up()
    link.control.send(Ready())
    _run_busy_loop(core, kv_worker, channels, link)


def _init_distributed(setup: Prepared, link: Link) -> tuple[RankChannels, Meet]:
    """Receive the connections to the other ranks, and create the communicators."""
    parallel_state = setup.model.share
    rank_info = parallel_state.place
    control = link.control
    channels: dict[int, Courier[RankCommand]] = {}
    shm_fds: dict[Peer, int] = {}
    while isinstance(message := control.receive(), Wire):
        fd = control.descriptor()
        if message.to == Peer.RANK:
            channels[message.number] = Courier(socket.socket(fileno=fd), RankCommand)
        else:
            shm_fds[message.to] = fd
    assert isinstance(message, Meet), message
    store: dict[str, bytes] = {}  # The rendezvous store, which the supervisor relays.

    def store_get(key: str) -> bytes:
        while key not in store:
            store.update((m.key, m.value) for m in control.pending() if isinstance(m, Announce))
            link.pulse.be_patient()
            control.wait(0 if key in store else IDLE_TICK_SECONDS)
        return store[key]

    def rendezvous(group: Peer, ranks: range) -> Meeting:
        return Meeting(
            ranks,
            rank_info.rank,
            shm_fds.get(group),
            crowded=setup.shares_cores,
            address=setup.placement.address,
            announce=lambda key, value: control.send(Announce(key, value)),
            hear=store_get,
        )

    ops = setup.model.ops
    if len(rank_info.team) > 1:
        parallel_state.team = ops.group(rendezvous(Peer.TP_GROUP, rank_info.team))
    if parallel_state.lockstep:
        parallel_state.everyone = ops.group(
            rendezvous(Peer.EP_GROUP, range(rank_info.layout.ranks))
        )
    return RankChannels(rank_info, link.pulse, channels), message


def _run_follower_loop(
    forward: ForwardRunner, kv_worker: KVConnectorWorker | None, channels: RankChannels, link: Link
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
            link.pulse.tick()


def _run_busy_loop(
    core: EngineCore, kv_worker: KVConnectorWorker | None, channels: RankChannels, link: Link
) -> NoReturn:
    """The driver's loop: receive requests, step, and send the outputs."""
    clients = ClientConnections(core)
    readable_fds: set[int] = set()
    while True:
        had_requests = core.has_requests
        if link.control.fileno() in readable_fds:
            _accept_connections(link, kv_worker, clients)
        clients.receive_requests(readable_fds)
        if core.offload:
            core.offload.exchange()
        if core.has_requests:
            for outputs in core.step():
                clients.send_outputs(outputs)
        elif had_requests:  # The last request was aborted, and the statistics must show that.
            clients.send_outputs([])
        else:
            core.idle()
        timeout = 0 if channels.has_dp_sync else min(core.idle_timeout, IDLE_TICK_SECONDS)
        if timeout:
            link.pulse.enter(Phase.WAITING)
        sources: list[Channel[Any] | socket.socket] = [link.control, *clients.channels.values()]
        if kv_worker and kv_worker.client:
            sources.append(kv_worker.client.bell)
        readable_fds = wait_for([*sources, *channels.dp_channels], timeout)


def _accept_connections(
    link: Link, kv_worker: KVConnectorWorker | None, clients: ClientConnections | None = None
) -> None:
    """Take up the sockets to the KV store and to API servers that the supervisor has passed."""
    for message in link.control.pending():
        if not isinstance(message, Wire):
            continue
        if message.to == Peer.KV_STORE and kv_worker:
            kv_worker.connect(socket.socket(fileno=link.control.descriptor()))
        elif clients:
            clients.connect(message.number, link.control.descriptor())
