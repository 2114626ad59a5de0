"""Messages between the supervisor and an agent about one process, beside the relayed ones."""

from msgspec import Struct

from stoker.ipc.control_messages import (
    ForkWorker,
    HeartbeatState,
    InFlightRange,
    PassFd,
    ProcessFailure,
    ToChild,
    ToSupervisor,
)

HOLDER_CONNECTION_ID = 0  # Of the weight holder's control channel, an agent's first connection.
NODE_TIMEOUT_SECONDS = 10  # A machine that is silent this long counts as lost.


class PassConnection(Struct, tag=True):
    """Tells the agent to forward `message` together with a TCP connection."""

    message: ForkWorker | PassFd
    connection_id: int
    # The agent to connect to. None means that the connection arrives at this agent's listener.
    peer_address: tuple[str, int] | None = None


class GetInFlight(Struct, tag=True):
    """Asks for a HeartbeatReport that includes the ranges in flight."""


class InspectHang(Struct, tag=True):
    """Tells the agent that the process has hung, so that it takes its stack and kills it."""

    stalled_seconds: float


class HeartbeatReport(Struct, tag=True):
    """The process's heartbeat, which the agent sends several times a second."""

    state: HeartbeatState
    in_flight: list[InFlightRange] | None = None  # Only in answer to GetInFlight.


class ExitReport(Struct, tag=True):
    """How the process ended. It is the last message on the channel."""

    failure: ProcessFailure


ToAgent = ToChild | PassConnection | GetInFlight | InspectHang
FromAgent = ToSupervisor | HeartbeatReport | ExitReport
