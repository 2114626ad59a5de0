"""An engine's calls to the supervisor, and its subscriptions to the supervisor's announcements."""

import asyncio
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from stoker.errors import GenerationFailed, NotFound, RequestError, Unavailable
from stoker.ipc.call_messages import (
    Announcement,
    AnnouncementApplied,
    Call,
    CallReply,
    encode_payload,
)
from stoker.ipc.channel import Channel, ChannelClosed

S = TypeVar("S", bound=Struct)
T = TypeVar("T")

_ERRORS = {error.status: error for error in (NotFound, GenerationFailed, Unavailable)}
_STOPPED = "The engine has been shut down."


class SupervisorClient:
    """The API server's end of `CallServer` and `Announcer`. Use it on the engine's event loop."""

    def __init__(self) -> None:
        self._channel: Channel[Any] | None = None
        self._has_connected = asyncio.Event()
        self._call_ids = itertools.count()
        self._replies: dict[int, asyncio.Future[CallReply]] = {}
        self._subscriptions: dict[str, tuple[type[Struct], Callable[[str, Any, Any], None]]] = {}

    def subscribe(
        self, value_type: type[S], apply: Callable[[str, S | None, int | None], None]
    ) -> None:
        """Call `apply` with the key, the value and the fd of each announcement of this class.

        The value is None if the key was removed, even one that this process never had. `apply`
        owns the fd, and must neither block nor raise. Subscribe before the control loop starts.
        """
        self._subscriptions[value_type.__name__] = value_type, apply

    async def call(self, request: Struct, result_type: type[T], fd: int | None = None) -> T:
        """Have the supervisor handle `request`, and return its result or raise its RequestError.

        The caller keeps `fd`. Cancelling a call that has been sent does not stop the supervisor.
        """
        fds = [] if fd is None else [fd]
        call = Call(
            next(self._call_ids), type(request).__name__, encode_payload(request), bool(fds)
        )
        await self._has_connected.wait()
        future = self._replies[call.call_id] = asyncio.get_running_loop().create_future()
        if self._channel:
            with suppress(ChannelClosed):  # The control loop notices it too, and disconnects.
                self._channel.send(call, fds)
        else:
            self.disconnect()
        reply = await future
        if reply.error is not None:
            raise _ERRORS.get(reply.status, RequestError)(reply.error)
        return msgspec.msgpack.decode(reply.payload, type=result_type)

    def connect(self, channel: Channel[Any]) -> None:
        self._channel = channel
        self._has_connected.set()

    def disconnect(self) -> None:
        """Fail the calls that wait, and all later ones."""
        self._channel = None
        for call_id in list(self._replies):
            self.on_reply(CallReply(call_id, error=_STOPPED, status=Unavailable.status))

    def on_reply(self, reply: CallReply) -> None:
        future = self._replies.pop(reply.call_id)
        if not future.done():
            future.set_result(reply)

    def on_announcement(self, message: Announcement) -> None:
        assert self._channel
        value_type, apply = self._subscriptions[message.kind]
        value = None
        if message.payload is not None:
            value = msgspec.msgpack.decode(message.payload, type=value_type)
        apply(message.key, value, self._channel.take_fd() if message.has_fd else None)
        self._channel.send(AnnouncementApplied())
