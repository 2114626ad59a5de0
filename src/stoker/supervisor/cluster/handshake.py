"""Connections between machines. Each end proves that it has the key before anything is decoded."""

import hmac
import secrets
import socket
import threading
from contextlib import suppress

Address = tuple[str, int]

SECONDS = 3
MAX_STRANGERS = 64  # Handshakes under way.
_NONCE, _TICKET, _PROOF = 16, 8, 32


def dial(address: Address, key: bytes, ticket: int) -> socket.socket:
    """If that fails, a connection whose other end has gone: every user must cope with one."""
    with suppress(OSError), socket.create_connection(address, SECONDS) as connection:
        ours = secrets.token_bytes(_NONCE) + ticket.to_bytes(_TICKET)
        theirs = _read(connection, _NONCE)
        connection.sendall(ours + _proof(key, b"dial", theirs + ours))
        if hmac.compare_digest(_read(connection, _PROOF), _proof(key, b"take", theirs + ours)):
            return _kept(connection)
    return _dead()


class Door:
    """A port at which those who have the key leave connections, each under a ticket."""

    def __init__(self, host: str, key: bytes) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener, self._key = socket.create_server((host, 0), family=family), key
        self.address: Address = host, self._listener.getsockname()[1]
        self._left: dict[int, socket.socket] = {}
        self._changed = threading.Condition()
        self._strangers = threading.Semaphore(MAX_STRANGERS)
        threading.Thread(target=self._accept, daemon=True).start()

    def take(self, ticket: int, seconds: float | None = SECONDS) -> socket.socket:
        with self._changed:
            self._changed.wait_for(lambda: ticket in self._left, seconds)
            return self._left.pop(ticket, None) or _dead()

    def _accept(self) -> None:
        while self._strangers.acquire():
            try:
                connection = self._listener.accept()[0]
                threading.Thread(target=self._greet, args=[connection], daemon=True).start()
            except OSError:
                self._strangers.release()

    def _greet(self, connection: socket.socket) -> None:
        with suppress(OSError), connection:
            connection.settimeout(SECONDS)
            connection.sendall(ours := secrets.token_bytes(_NONCE))
            theirs = _read(connection, _NONCE + _TICKET)
            proof = _read(connection, _PROOF)
            if hmac.compare_digest(proof, _proof(self._key, b"dial", ours + theirs)):
                connection.sendall(_proof(self._key, b"take", ours + theirs))
                with self._changed:
                    self._left[int.from_bytes(theirs[_NONCE:])] = _kept(connection)
                    self._changed.notify_all()
        self._strangers.release()


def insist_on_life(connection: socket.socket, seconds: int) -> socket.socket:
    """Have it close once the other machine has been silent that long, even while idle."""
    if connection.family != socket.AF_UNIX and hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)
    return connection


def _proof(key: bytes, side: bytes, nonces: bytes) -> bytes:
    return hmac.digest(key, side + nonces, "sha256")


def _read(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionResetError
        data += more
    return data


def _kept(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection.dup()


def _dead() -> socket.socket:
    near, far = socket.socketpair()
    far.close()
    return near
