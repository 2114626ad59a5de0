"""Accepts connections on the transfer port, and passes on those that prove a grant.

All handshakes share one thread. So a stranger costs a descriptor and a few bytes, for a short time.
"""

import asyncio
import hmac
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from stoker.config import Secret
from stoker.ipc.store_messages import TransferReport
from stoker.kv_store.transfer import wire
from stoker.kv_store.transfer.wire import Handshake

HANDSHAKE_SECONDS = 5
# Past this the oldest is closed, so that idle connections cannot keep a decode server out.
MAX_HANDSHAKES = 128
ACCEPT_RETRY_SECONDS = 0.1


class Acceptor:
    """Hands each connection that has proved a grant to `on_proved`, which must close it."""

    def __init__(
        self,
        listener: socket.socket,
        port_secret: Secret,
        on_proved: Callable[[socket.socket, Handshake], None],
        report: TransferReport,
    ) -> None:
        self._listener = listener
        self._port_secret = port_secret
        self._on_proved = on_proved
        self._report = report
        self._handshakes: dict[asyncio.Task[None], None] = {}  # The oldest first.

    async def run(self) -> NoReturn:
        self._listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # It was reset while it was queued, or there is no descriptor left.
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)
                continue
            if len(self._handshakes) >= MAX_HANDSHAKES:
                oldest = next(iter(self._handshakes))
                del self._handshakes[oldest]
                oldest.cancel()
            task = asyncio.create_task(self._admit(connection))
            self._handshakes[task] = None
            task.add_done_callback(lambda done: self._handshakes.pop(done, None))
            await asyncio.sleep(0)  # A flood of connections must not starve the handshakes.

    async def _admit(self, connection: socket.socket) -> None:
        handshake = None
        try:
            with suppress(OSError):  # TimeoutError is one.
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    handshake = await self._challenge(connection)
        finally:
            if handshake:
                self._on_proved(connection, handshake)
            else:
                self._report.refused_connections += 1
                connection.close()

    async def _challenge(self, connection: socket.socket) -> Handshake | None:
        """Ask for a grant and its proof. Returns None unless both are good."""
        loop = asyncio.get_running_loop()
        nonce = os.urandom(wire.NONCE_BYTES)
        await loop.sock_sendall(connection, wire.CHALLENGE.pack(wire.MAGIC, nonce))
        answer = b""
        while num_missing := wire.ANSWER.size - len(answer):
            if not (data := await loop.sock_recv(connection, num_missing)):
                return None
            answer += data
        magic, grant, their_nonce, proof = wire.ANSWER.unpack(answer)
        handshake = Handshake(wire.grant_key(self._port_secret, grant), nonce + their_nonce)
        is_proved = magic == wire.MAGIC and hmac.compare_digest(proof, handshake.proof)
        return handshake if is_proved and not wire.has_expired(grant) else None
