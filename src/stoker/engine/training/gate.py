"""Decides which of an API server's requests run, so that none mixes two versions of the weights."""

from collections.abc import Callable
from dataclasses import dataclass, field

from stoker.engine.pooling.job import PoolingJob
from stoker.engine.request_stream import RequestStream
from stoker.ipc.training_messages import ServingState

_Request = RequestStream | PoolingJob


@dataclass(eq=False)
class _Reply:
    """The engine requests of one reply, which run, stand still and are aborted together."""

    is_held: bool
    weight_version: str
    is_aborted: bool = False
    requests: list[_Request] = field(default_factory=list)


class RequestGate:
    """Applies the `ServingState` to requests.

    A reply runs from its release until it is closed or aborted, whatever happens to its workers or
    its reader. The weights change only while none runs.
    """

    def __init__(self, on_stopped: Callable[[int], None]) -> None:
        """`on_stopped` gets the serial of each state that holds requests, once none runs."""
        self.state = ServingState()
        self._on_stopped = on_stopped
        self._replies: dict[_Request, _Reply] = {}
        self._running: set[_Reply] = set()
        self._reported_serial = 0

    def would_hold(self, continued: _Request | None = None) -> bool:
        """Whether a new request must wait. One that continues a reply does as the reply does."""
        if continued:
            return self._replies[continued] not in self._running
        return self.state.holds_requests

    def add(self, request: _Request, continued: _Request | None = None) -> None:
        """Follow a request that was made as `would_hold` says."""
        if continued:
            reply = self._replies[continued]
        else:
            reply = _Reply(self.state.holds_requests, self.state.weight_version)
            if not reply.is_held:
                self._running.add(reply)
        reply.requests.append(request)
        self._replies[request] = reply
        request.begin_weight_version(reply.weight_version)
        if reply.is_aborted:
            request.abort()

    def remove(self, request: _Request) -> None:
        if reply := self._replies.pop(request, None):
            reply.requests.remove(request)
            if not reply.requests:
                self._running.discard(reply)
                self._report_if_stopped()

    def apply(self, state: ServingState) -> None:
        aborts = state.num_aborts > self.state.num_aborts
        self.state = state
        for reply in dict.fromkeys(self._replies.values()):
            if reply.is_aborted:
                continue
            if aborts:
                self._abort(reply)
            elif reply.is_held and not state.holds_requests:
                self._release(reply)
            elif state.keeps_requests and not reply.is_held:
                self._hold(reply)
        self._report_if_stopped()

    def fail_held(self, error: Exception) -> None:
        for request, reply in self._replies.items():
            if reply.is_held:
                request.fail(error)

    def _abort(self, reply: _Reply) -> None:
        reply.is_aborted = True
        self._running.discard(reply)
        for request in reply.requests:
            request.abort()

    def _hold(self, reply: _Reply) -> None:
        reply.is_held = True
        self._running.discard(reply)
        for request in reply.requests:
            request.set_held(True)

    def _release(self, reply: _Reply) -> None:
        reply.is_held = False
        reply.weight_version = self.state.weight_version
        self._running.add(reply)
        for request in reply.requests:
            request.begin_weight_version(reply.weight_version)
            request.set_held(False)

    def _report_if_stopped(self) -> None:
        state = self.state
        if state.holds_requests and not self._running and self._reported_serial < state.serial:
            self._reported_serial = state.serial
            self._on_stopped(state.serial)
