"""Runs the API servers' calls in the supervisor's loop, a step at a time."""

import logging
import os
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from stoker.errors import GenerationFailed, RequestError, StokerError, Unavailable
from stoker.ipc.call_messages import MAX_PAYLOAD_BYTES, Call, CallReply, encode_payload
from stoker.supervisor.process import ProcessHandle

log = logging.getLogger(__name__)

R = TypeVar("R", bound=Struct)
T = TypeVar("T")

Steps = Generator[None, None, T]  # It yields whenever it has to wait, and returns its result.

_MAX_ERROR_CHARACTERS = MAX_PAYLOAD_BYTES // 8


class _RunningCall(NamedTuple):
    """A call that has not been answered."""

    caller: ProcessHandle
    call_id: int
    steps: Steps[object]


class CallServer:
    """Passes each call to the handler of its class, and sends back the result or the error.

    A handler is a generator that must never block: it yields while it waits. It runs to its end
    even if the caller dies, so that no change is left half made.
    """

    def __init__(self) -> None:
        self._handlers: dict[str, tuple[type[Struct], Callable[[Any, Any], Steps[object]]]] = {}
        self._running: list[_RunningCall] = []
        self._unsent: list[tuple[ProcessHandle, CallReply]] = []

    def register(
        self, request_type: type[R], handler: Callable[[R, int | None], Steps[object]]
    ) -> None:
        """`handler` gets the request and its fd, which is closed when the handler ends."""
        self._handlers[request_type.__name__] = request_type, handler

    def start(self, caller: ProcessHandle, call: Call) -> None:
        fd = caller.channel.take_fd() if call.has_fd and caller.channel.has_fd else None
        self._running.append(_RunningCall(caller, call.call_id, self._run(call, fd)))

    def advance(self) -> None:
        """Run each call until it has to wait, and answer those that have ended."""
        while ended := [call for call in self._running if self._step(call)]:
            self._running = [call for call in self._running if call not in ended]
        unsent, self._unsent = self._unsent, []
        for caller, reply in unsent:
            if caller.channel.is_closed:
                continue
            if caller.channel.has_room:
                caller.send(reply)
            else:
                self._unsent.append((caller, reply))

    def close(self) -> None:
        """End the calls that are running, and let them clean up."""
        while self._running:
            self._running.pop().steps.close()

    def _run(self, call: Call, fd: int | None) -> Steps[object]:
        if call.has_fd and fd is None:
            raise Unavailable("The server has too many open files.", "Raise `ulimit -n`.")
        try:
            request_type, handler = self._handlers[call.kind]
            return (yield from handler(msgspec.msgpack.decode(call.payload, type=request_type), fd))
        finally:
            if fd is not None:
                os.close(fd)

    def _step(self, call: _RunningCall) -> bool:
        """Returns whether the call has ended."""
        try:
            next(call.steps)
        except StopIteration as stop:
            reply = CallReply(call.call_id, encode_payload(stop.value))
        except StokerError as error:
            status = error.status if isinstance(error, RequestError) else RequestError.status
            reply = CallReply(call.call_id, error=str(error)[:_MAX_ERROR_CHARACTERS], status=status)
        except Exception:
            log.exception("A call to the supervisor failed")
            message = "The call failed in the supervisor. See the server's log."
            reply = CallReply(call.call_id, error=message, status=GenerationFailed.status)
        else:
            return False
        self._unsent.append((call.caller, reply))
        return True
