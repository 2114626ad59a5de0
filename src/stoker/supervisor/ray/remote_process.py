"""The supervisor's handle on a process on another machine."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, structs

from stoker.config import HttpConfig, HubConfig
from stoker.ipc.channel import Channel, ChannelClosed
from stoker.ipc.control_messages import (
    HeartbeatState,
    InFlightRange,
    LoadWeights,
    ProcessFailure,
    ProcessRole,
    StartupInfo,
    ToChild,
)
from stoker.ipc.heartbeat import Phase
from stoker.supervisor.process import ProcessHandle
from stoker.supervisor.ray.handshake import Address, enable_keepalive
from stoker.supervisor.ray.messages import (
    NODE_TIMEOUT_SECONDS,
    ExitReport,
    FromAgent,
    GetInFlight,
    HeartbeatReport,
    InspectHang,
)

IN_FLIGHT_TIMEOUT_SECONDS = 0.3
EXIT_REPORT_TIMEOUT_SECONDS = 3


class RemoteProcess(ProcessHandle):
    """A weight holder or worker that is reached through the agent of its rank."""

    def __init__(
        self, role: ProcessRole, rank: int, agent_address: Address, connection: socket.socket
    ) -> None:
        enable_keepalive(connection, NODE_TIMEOUT_SECONDS)
        super().__init__(role, rank, Channel(connection, FromAgent))
        self.agent_address = agent_address
        self._heartbeat_state = HeartbeatState()
        self._in_flight: list[InFlightRange] | None = None
        self._failure: ProcessFailure | None = None

    @property
    def heartbeat_state(self) -> HeartbeatState:
        return self._heartbeat_state

    @property
    def in_flight(self) -> list[InFlightRange]:
        self._in_flight = None
        self._ask(GetInFlight(), IN_FLIGHT_TIMEOUT_SECONDS, lambda: self._in_flight is not None)
        if self._failure:
            return self._failure.in_flight
        return self._in_flight or []

    def inspect_failure(self, is_hung: bool) -> ProcessFailure:
        """Get the agent's ExitReport. If none comes, the whole rank counts as unreachable."""
        question = InspectHang(self.stalled_seconds) if is_hung else GetInFlight()
        self._ask(question, EXIT_REPORT_TIMEOUT_SECONDS, lambda: self._failure is not None)
        failure = self._failure or ProcessFailure(
            role="weight holder",
            rank=self.rank,
            pid=self.pid,
            kind="unreachable",
            description="was lost with its machine or its actor",
            phase=str(Phase(self._heartbeat_state.phase)),
            in_flight=[],
            stack="",
        )
        return structs.replace(failure, machine=self.agent_address[0])

    def send(self, message: ToChild, fds: Sequence[int] = ()) -> None:
        """Send a message, with absolute paths and without secrets, which no rank needs."""
        if isinstance(message, StartupInfo):
            model = structs.replace(message.config.model, hub=HubConfig())
            config = structs.replace(message.config, model=model, http=HttpConfig())
            message = structs.replace(message, config=config)
        if isinstance(message, StartupInfo | LoadWeights):
            model_dirs = [str(Path(directory).absolute()) for directory in message.model_dirs]
            message = structs.replace(message, model_dirs=model_dirs)
        self.send_to_agent(message)

    def send_to_agent(self, message: Struct) -> None:
        with suppress(ChannelClosed):
            self.channel.send(message)

    def kill(self) -> None:
        self.channel.shutdown()  # The agent kills a process whose connection closes.

    def reap(self) -> bool:
        return True

    def _ask(self, question: Struct, seconds: float, is_answered: Callable[[], bool]) -> None:
        """Send `question`, and receive until it is answered, the channel closes or time is up."""
        self.send_to_agent(question)
        deadline = time.monotonic() + seconds
        while (
            self.receive_pending()
            and not is_answered()
            and (left := deadline - time.monotonic()) > 0
        ):
            self.channel.wait(left)

    def _handle_message(self, message: FromAgent) -> None:
        if isinstance(message, HeartbeatReport):
            self._heartbeat_state = message.state
            if message.in_flight is not None:
                self._in_flight = message.in_flight
        elif isinstance(message, ExitReport):
            self._failure = message.failure
        else:
            super()._handle_message(message)
