"""The supervisor's view of a process on another machine, through that rank's agent."""

import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, structs

from stoker.channel import Channel, Closed
from stoker.config import HttpConfig, HubConfig
from stoker.control import Failure, InFlight, Load, Role, Start, ToChild, ToSupervisor, Vitals
from stoker.pulse import Phase
from stoker.supervisor.cluster import orders
from stoker.supervisor.cluster.handshake import Address, insist_on_life
from stoker.supervisor.processes import Watched

SPANS_SECONDS = 0.3
FINDINGS_SECONDS = 3


class Remote(Watched):
    def __init__(self, role: Role, rank: int, address: Address, connection: socket.socket) -> None:
        insist_on_life(connection, orders.SILENT_MACHINE_SECONDS)
        super().__init__(role, rank, Channel(connection, orders.FromAgent))
        self.address = address
        self._vitals = Vitals()
        self._spans: list[InFlight] | None = None
        self._failure: Failure | None = None

    @property
    def vitals(self) -> Vitals:
        return self._vitals

    @property
    def in_flight(self) -> list[InFlight]:
        self._spans = None
        self._ask(orders.AskSpans(), SPANS_SECONDS, lambda: self._spans is not None)
        return self._failure.in_flight if self._failure else self._spans or []

    def examine(self, hung: bool) -> Failure:
        question = orders.Examine(self.silence) if hung else orders.AskSpans()
        self._ask(question, FINDINGS_SECONDS, lambda: self._failure is not None)
        failure = self._failure or Failure(
            role="weight holder",
            rank=self.rank,
            pid=self.pid,
            kind="unreachable",
            what="was lost with its machine or its actor",
            phase=str(Phase(self._vitals.phase)),
            in_flight=[],
            stack="",
        )
        return structs.replace(failure, machine=self.address[0])

    def send(self, message: ToChild, descriptors: Sequence[int] = ()) -> None:
        if isinstance(message, Start):  # A rank needs no secret, so none travels.
            model = structs.replace(message.config.model, hub=HubConfig())
            config = structs.replace(message.config, model=model, http=HttpConfig())
            message = structs.replace(message, config=config)
        if isinstance(message, Start | Load):
            folders = [str(Path(folder).absolute()) for folder in message.folders]
            message = structs.replace(message, folders=folders)
        self.order(message)

    def order(self, message: Struct) -> None:
        with suppress(Closed):
            self.channel.send(message)

    def kill(self) -> None:
        self.channel.hang_up()

    def reap(self) -> bool:
        return True

    def _ask(self, question: Struct, seconds: float, answered: Callable[[], bool]) -> None:
        self.order(question)
        deadline = time.monotonic() + seconds
        while self.listen() and not answered() and (left := deadline - time.monotonic()) > 0:
            self.channel.wait(left)

    def _take(self, message: ToSupervisor | orders.Signs | orders.Findings) -> None:
        if isinstance(message, orders.Signs):
            self._vitals = message.vitals
            self._spans = self._spans if message.spans is None else message.spans
        elif isinstance(message, orders.Findings):
            self._failure = message.failure
        else:
            super()._take(message)
