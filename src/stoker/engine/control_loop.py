"""The loop that applies the supervisor's control messages to an engine."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from stoker.engine.context import EngineContext
from stoker.ipc.call_messages import Announcement, CallReply
from stoker.ipc.channel import Channel
from stoker.ipc.control_messages import (
    ApiKeys,
    AttachReplica,
    Drain,
    ReplicaAttached,
    ToChild,
    WorkerLost,
)
from stoker.ipc.heartbeat import IDLE_TICK_SECONDS
from stoker.ipc.store_messages import StoreReport

EXTRA_RESERVED_FDS = 4  # Beyond one for each replica, since a thread may open a file meanwhile.


async def run_control_loop(
    context: EngineContext,
    channel: Channel[ToChild],
    on_drain: Callable[[Drain], None],
    on_tick: Callable[[], None],
) -> None:
    """Handle the supervisor's messages until its channel closes.

    `on_tick` is called after each batch of messages, and at least every `IDLE_TICK_SECONDS`.
    """
    engine = context.engine
    readable = asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_reader(channel.fileno(), readable.set)
    reserved_fds = _ReservedFds(
        channel.fileno(), context.config.parallel.data_parallel_size + EXTRA_RESERVED_FDS
    )
    engine.supervisor.connect(channel)
    try:
        while True:
            reserved_fds.release()
            messages = channel.receive_pending()
            reserved_fds.reserve()
            for message in messages:
                if isinstance(message, AttachReplica):
                    context.multimodal.set_model_info(message.model_info)
                    connection = socket.socket(fileno=channel.take_fd()) if message.pids else None
                    await engine.attach_replica(message, connection)
                    channel.send(ReplicaAttached())
                elif isinstance(message, WorkerLost):
                    channel.send(await engine.handle_worker_lost(message))
                elif isinstance(message, CallReply):
                    engine.supervisor.on_reply(message)
                elif isinstance(message, Announcement):
                    engine.supervisor.on_announcement(message)
                elif isinstance(message, StoreReport):
                    engine.stats.store_report = message
                elif isinstance(message, ApiKeys):
                    engine.tenants.replace_keys(message)
                elif isinstance(message, Drain):
                    on_drain(message)
            on_tick()
            with suppress(TimeoutError):
                async with asyncio.timeout(IDLE_TICK_SECONDS):
                    await readable.wait()
            readable.clear()
    finally:
        engine.supervisor.disconnect()
        reserved_fds.release()
        loop.remove_reader(channel.fileno())


class _ReservedFds:
    """File descriptors that are held open, and closed just before a message is received.

    A new worker's socket comes with a message. If clients had used up the limit of open files, the
    kernel would discard it.
    """

    def __init__(self, fd_to_duplicate: int, count: int) -> None:
        self._fd_to_duplicate = fd_to_duplicate
        self._count = count
        self._fds: list[int] = []

    def reserve(self) -> None:
        with suppress(OSError):
            while len(self._fds) < self._count:
                self._fds.append(os.dup(self._fd_to_duplicate))

    def release(self) -> None:
        while self._fds:
            os.close(self._fds.pop())
