"""The agent in each rank's Ray actor, which acts for the supervisor on that machine."""

import threading
import time
from dataclasses import dataclass

from stoker import logs
from stoker.ipc.channel import Channel, ChannelClosed, wait_readable
from stoker.ipc.control_messages import ForkWorker, WorkerForked
from stoker.supervisor.failure import FailureInspector
from stoker.supervisor.process import LocalProcess
from stoker.supervisor.ray.handshake import (
    CONNECT_SECONDS,
    AuthListener,
    connect,
    enable_keepalive,
)
from stoker.supervisor.ray.messages import (
    HOLDER_CONNECTION_ID,
    NODE_TIMEOUT_SECONDS,
    ExitReport,
    GetInFlight,
    HeartbeatReport,
    InspectHang,
    PassConnection,
    ToAgent,
)

HEARTBEAT_REPORT_SECONDS = 0.1


@dataclass(eq=False)
class _Relay:
    """A local process, and the channel to the supervisor's RemoteProcess for it."""

    process: LocalProcess
    supervisor: Channel[ToAgent]
    reported_at: float = 0


class Agent:
    """Starts one rank's weight holder, and relays messages and heartbeats for it and its workers.

    It runs on its own thread for as long as that weight holder lives.
    """

    def __init__(self, host: str, key: bytes, rank: int) -> None:
        self._listener = AuthListener(host, key)
        self.address = self._listener.address
        self._key = key
        self._rank = rank
        self._inspector = FailureInspector()
        self._relays: list[_Relay] = []
        self._forking: dict[int, LocalProcess] = {}  # Workers with no pid yet, by generation.
        self._unreaped: list[LocalProcess] = []
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        """Run the agent. If this thread ends, Linux kills the weight holder, and so the worker."""
        with logs.relay_stderr():
            self._relay_all()

    def _relay_all(self) -> None:
        try:
            self._holder = LocalProcess.spawn("weight holder", self._rank)
            self._add_relay(self._holder, HOLDER_CONNECTION_ID, None)
            while self._relays:
                local = [relay.process.channel for relay in self._relays]
                remote = [relay.supervisor for relay in self._relays]
                wait_readable([*local, *remote], HEARTBEAT_REPORT_SECONDS)
                for relay in list(self._relays):
                    try:
                        self._forward(relay)
                    except ChannelClosed:
                        self._remove_relay(relay)
                self._unreaped = [process for process in self._unreaped if not process.reap()]
        finally:
            for relay in list(self._relays):
                self._remove_relay(relay)

    def _add_relay(self, process: LocalProcess, connection_id: int, seconds: float | None) -> None:
        """Wait up to `seconds` for the supervisor's connection, and pair it with `process`."""
        connection = self._listener.take(connection_id, seconds)
        enable_keepalive(connection, NODE_TIMEOUT_SECONDS)
        self._relays.append(_Relay(process, Channel(connection, ToAgent)))

    def _forward(self, relay: _Relay) -> None:
        """Pass on pending messages both ways. Raises ChannelClosed once either side is gone."""
        process, supervisor = relay.process, relay.supervisor
        is_alive = process.receive_pending()
        is_hung = False
        while process.inbox:
            message = process.inbox.popleft()
            if isinstance(message, WorkerForked):
                self._forking.pop(message.generation).on_started(message.pid)
            supervisor.send(message)
        for command in supervisor.receive_pending():
            if isinstance(command, PassConnection):
                self._pass_connection(process, command)
            elif isinstance(command, GetInFlight):
                supervisor.send(HeartbeatReport(process.heartbeat_state, process.in_flight))
            elif isinstance(command, InspectHang):
                process.stalled_seconds = command.stalled_seconds
                is_hung = is_alive
            else:
                process.send(command)
        if is_hung or not is_alive:
            if process.fatal_error:
                supervisor.send(process.fatal_error)
            supervisor.send(ExitReport(self._inspector.inspect(process, is_hung, self._holder)))
            raise ChannelClosed
        if time.monotonic() > relay.reported_at + HEARTBEAT_REPORT_SECONDS:
            relay.reported_at = time.monotonic()
            supervisor.send(HeartbeatReport(process.heartbeat_state))

    def _pass_connection(self, process: LocalProcess, command: PassConnection) -> None:
        if isinstance(command.message, ForkWorker):
            # The connection is the new worker's control channel, which the agent relays.
            worker = LocalProcess("worker", rank=self._rank)
            self._forking[command.message.generation] = worker
            self._add_relay(worker, command.connection_id, CONNECT_SECONDS)
            process.send(command.message, worker.child_fds)
            return
        if command.peer_address:
            connection = connect(command.peer_address, self._key, command.connection_id)
        else:
            connection = self._listener.take(command.connection_id)
        with connection:
            process.send(command.message, [connection.fileno()])

    def _remove_relay(self, relay: _Relay) -> None:
        """Close the supervisor's connection, and kill the process."""
        self._relays.remove(relay)
        relay.supervisor.close()
        relay.process.kill()
        relay.process.close()
        self._unreaped.append(relay.process)
