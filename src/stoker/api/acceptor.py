"""Accepts connections, and keeps the last file descriptors below the limit for the server itself.

Past its limit, a connection is an overflow connection: it gets one reply, which is a 503 unless it
is a health probe. A failed liveness probe would have the server killed with all its streams.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from stoker import system
from stoker.api.connection import HEADER_TIMEOUT_SECONDS, Connection
from stoker.api.metrics.definitions import HttpStats
from stoker.logs import ThrottledLog

log = logging.getLogger(__name__)

OVERFLOW_DIVISOR = 3  # A third of the reserved descriptors are for overflow connections.
ACCEPTS_PER_EVENT = 4  # Few, so that API servers on one port share a burst.
RETRY_SECONDS = 0.1


class Acceptor:
    """Accepts connections from a listening socket on the running event loop."""

    def __init__(
        self,
        listener: socket.socket,
        make_connection: Callable[[bool], Connection],
        tls: ssl.SSLContext | None,
        http_stats: HttpStats,
    ) -> None:
        """`make_connection` is told whether it makes an overflow connection."""
        self._listener = listener
        self._make_connection = make_connection
        self._tls = tls
        self._http_stats = http_stats
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._overflow: dict[asyncio.Task[None], None] = {}  # Oldest first.
        self._is_closed = False
        self._log = ThrottledLog(log)
        listener.setblocking(False)
        self._listen()

    @property
    def is_connecting(self) -> bool:
        """Whether an accepted connection is still being set up."""
        return len(self._tasks) > len(self._overflow)

    def close(self) -> None:
        """Accept what waits in the backlog, which closing would reset, and close the listener."""
        if self._is_closed:
            return
        self._is_closed = True
        self._loop.remove_reader(self._listener.fileno())
        self._accept(socket.SOMAXCONN)
        self._listener.close()

    def _listen(self) -> None:
        if not self._is_closed:
            self._loop.add_reader(self._listener.fileno(), self._accept, ACCEPTS_PER_EVENT)

    def _accept(self, max_count: int) -> None:
        limit = system.open_file_limit()
        for _ in range(max_count):
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                self._warn(f"Connections cannot be accepted: {error.strerror}", limit)
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(RETRY_SECONDS, self._listen)
                return
            is_overflow = system.is_reserved_fd(accepted.fileno())
            task = self._loop.create_task(self._connect(accepted, is_overflow))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            if is_overflow:
                self._warn("New connections are being refused", limit)
                self._add_overflow(task, system.num_reserved_fds() // OVERFLOW_DIVISOR)
                return

    def _add_overflow(self, task: asyncio.Task[None], limit: int) -> None:
        """Track an overflow connection, and evict the oldest if there are more than `limit`."""
        self._http_stats.overflow_connections += 1
        self._overflow[task] = None
        task.add_done_callback(lambda done: self._overflow.pop(done, None))
        if len(self._overflow) > limit:
            oldest = next(iter(self._overflow))
            del self._overflow[oldest]
            oldest.cancel()

    async def _connect(self, accepted: socket.socket, is_overflow: bool) -> None:
        connection = self._make_connection(is_overflow)
        with suppress(OSError):  # The client has left, or its TLS handshake failed.
            if accepted.family != socket.AF_UNIX:
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: connection,
                accepted,
                ssl=self._tls,
                ssl_handshake_timeout=HEADER_TIMEOUT_SECONDS if self._tls else None,
            )
            if is_overflow:
                try:
                    await connection.lost.wait()
                finally:
                    connection.evict()

    def _warn(self, problem: str, limit: int) -> None:
        self._log.warning(
            "open files",
            f"{problem}, as the API server is at its limit of {limit:,} open files. "
            "Running requests go on. "
            "Raise it with `ulimit -n`, LimitNOFILE in systemd, or --ulimit nofile in Docker.",
        )
