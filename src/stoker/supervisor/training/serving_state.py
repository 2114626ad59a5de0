"""Changes the state that tells the API servers whether requests may run, and awaits the effect."""

from typing import Any

from msgspec import structs

from stoker.ipc.training_messages import RequestsStopped, ServingState
from stoker.supervisor.announcer import Announcer
from stoker.supervisor.api_servers import ApiServerSlot
from stoker.supervisor.calls import CallServer, Steps


class ServingStateKeeper:
    """Keeps the `ServingState`, and knows which API servers have stopped their requests."""

    def __init__(self, calls: CallServer, announcer: Announcer, slots: list[ApiServerSlot]) -> None:
        self.state = ServingState()
        self._announcer = announcer
        self._slots = slots
        self._stopped_serials: dict[int, int] = {}  # By the API server's instance id.
        calls.register(RequestsStopped, self._on_requests_stopped)

    def change(self, **fields: Any) -> None:
        self.state = structs.replace(self.state, serial=self.state.serial + 1, **fields)
        self._announcer.announce(self.state)

    def wait_until_applied(self) -> Steps[None]:
        yield from self._announcer.wait_until_applied(ServingState)

    def wait_until_requests_stop(self) -> Steps[None]:
        """Yield until no API server runs a request, or until requests are no longer held.

        An API server that has stopped its requests starts none for as long as they are held.
        """
        serial = self.state.serial
        while self.state.holds_requests and any(
            self._stopped_serials.get(slot.instance_id, 0) < serial
            for slot in self._slots
            if slot.is_checked and slot.instance_id is not None
        ):
            yield

    def _on_requests_stopped(self, report: RequestsStopped, _: int | None) -> Steps[None]:
        self._stopped_serials[report.instance_id] = report.serial
        yield from ()
