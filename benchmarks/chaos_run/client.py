"""The HTTP client. It knows each connection's port, and so which API server has accepted it."""

import asyncio
import json
import socket
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
import psutil

from chaos_run.server import API_KEY, Server, client_ports

Json = dict[str, Any]


class BadReply(Exception):
    """The server answered with an error, or broke the protocol."""


class ApiServerKilled(Exception):
    """A request was lost with the API server that had it, which is the only loss allowed."""


@dataclass(eq=False)
class Connection:
    """The connection of one HTTP request."""

    port: int = 0
    is_api_server_killed: bool = False


_connection: ContextVar[Connection] = ContextVar("connection")


def _open_socket(_: aiohttp.AddrInfoType) -> socket.socket:
    """Make a socket for aiohttp, and record its port in the current task's connection."""
    created = socket.socket()
    created.bind(("127.0.0.1", 0))
    _connection.get().port = created.getsockname()[1]
    return created


class Client:
    """Sends each request to one server on a connection of its own."""

    def __init__(self, server: Server) -> None:
        self.connections: set[Connection] = set()
        self.num_messages = 0  # Replies to a POST and streams' events, as a measure of progress.
        self.next_victim: psutil.Process | None = None  # The API server that is about to be killed.
        self.trace_ids: list[str] | None = None  # If it traces: of each POST that has succeeded.
        self._victims_jobs: list[Connection] = []
        self._may_connect = asyncio.Event()
        self._may_connect.set()
        self._session = aiohttp.ClientSession(
            server.url,
            headers={"Authorization": f"Bearer {API_KEY}"},
            timeout=aiohttp.ClientTimeout(),
            connector=aiohttp.TCPConnector(force_close=True, limit=0, socket_factory=_open_socket),
            read_bufsize=1 << 20,
        )

    async def close(self) -> None:
        await self._session.close()

    def start_job(self) -> Connection:
        """Return this task's open connection, whose work goes on at its API server after it."""
        connection = _connection.get()
        if self.next_victim and connection.port in client_ports(self.next_victim):
            self._victims_jobs.append(connection)
        return connection

    def excuse_victim(self) -> int:
        """Allow the loss of what the stopped `next_victim` has, and count its connections."""
        assert self.next_victim
        ports = client_ports(self.next_victim)
        doomed = [connection for connection in self.connections if connection.port in ports]
        for connection in [*doomed, *self._victims_jobs]:
            connection.is_api_server_killed = True
        self.next_victim, self._victims_jobs = None, []
        if self.trace_ids:
            self.trace_ids.clear()  # Their spans may still be in its buffer.
        return len(doomed)

    @contextmanager
    def no_new_connections(self) -> Iterator[None]:
        self._may_connect.clear()
        try:
            yield
        finally:
            self._may_connect.set()

    @asynccontextmanager
    async def request(
        self, method: str, route: str, body: Json | None = None, status: int = 200
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request, which must get this status."""
        await self._may_connect.wait()
        connection = Connection()
        _connection.set(connection)
        self.connections.add(connection)
        trace_id = uuid.uuid4().hex
        headers = {"traceparent": f"00-{trace_id}-{trace_id[:16]}-01"}
        try:
            async with self._session.request(method, route, json=body, headers=headers) as response:
                if response.status != status:
                    raise BadReply(f"{route} got {response.status}: {await response.text()}")
                yield response
            if self.trace_ids is not None and body and not connection.is_api_server_killed:
                self.trace_ids.append(trace_id)
        except aiohttp.ClientError as error:
            if connection.is_api_server_killed:
                raise ApiServerKilled from error
            raise
        finally:
            self.connections.remove(connection)

    async def ask(self, method: str, route: str, body: Json | None = None) -> Json:
        async with self.request(method, route, body) as response:
            reply: Json = await response.json()
        self.num_messages += method == "POST"
        return reply

    async def events(self, response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
        """Parse server-sent events. `[DONE]` becomes an event of that type."""
        async for line in response.content:
            if line == b"data: [DONE]\n":
                yield {"type": "[DONE]"}
            elif line.startswith(b"data: "):
                event = json.loads(line.removeprefix(b"data: "))
                if event.get("error") or event.get("type") in ("error", "response.failed"):
                    raise BadReply(f"The stream failed: {event}")
                self.num_messages += 1
                yield event

    async def metrics(self) -> dict[str, float]:
        """Each metric's sum over its labels."""
        async with self.request("GET", "/metrics") as response:
            lines = (await response.text()).splitlines()
        totals: dict[str, float] = {}
        for line in lines:
            if line and not line.startswith("#"):
                series, _, value = line.rpartition(" ")
                name = series.partition("{")[0]
                totals[name] = totals.get(name, 0) + float(value)
        return totals
