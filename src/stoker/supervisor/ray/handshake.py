"""Authenticated TCP connections between machines.

Each end proves by HMAC challenge and response that it has the shared key, before any message is
decoded. A connection that cannot be made is returned as a socket whose peer has closed, since
every user must handle that case anyway.
"""

import hmac
import secrets
import socket
import threading
from contextlib import suppress

Address = tuple[str, int]

CONNECT_SECONDS = 3
MAX_PENDING_HANDSHAKES = 64

_NONCE_BYTES = 16
_ID_BYTES = 8
_PROOF_BYTES = 32
# Each side signs its own label, so that its proof cannot be replayed as the other's.
_CLIENT = b"dial"
_SERVER = b"take"


def connect(address: Address, key: bytes, connection_id: int) -> socket.socket:
    """Connect to an AuthListener, whose owner then takes the other end by `connection_id`."""
    with suppress(OSError), socket.create_connection(address, CONNECT_SECONDS) as connection:
        hello = secrets.token_bytes(_NONCE_BYTES) + connection_id.to_bytes(_ID_BYTES)
        challenge = _read_exactly(connection, _NONCE_BYTES) + hello
        connection.sendall(hello + _sign(key, _CLIENT, challenge))
        proof = _read_exactly(connection, _PROOF_BYTES)
        if hmac.compare_digest(proof, _sign(key, _SERVER, challenge)):
            return _finish_handshake(connection)
    return _disconnected_socket()


class AuthListener:
    """Accepts connections from peers that have the key, and holds each until it is taken by id."""

    def __init__(self, host: str, key: bytes) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self.address: Address = host, self._listener.getsockname()[1]
        self._key = key
        self._accepted: dict[int, socket.socket] = {}
        self._changed = threading.Condition()
        self._handshake_slots = threading.Semaphore(MAX_PENDING_HANDSHAKES)
        threading.Thread(target=self._accept_loop, daemon=True).start()

    def take(self, connection_id: int, seconds: float | None = CONNECT_SECONDS) -> socket.socket:
        """Wait up to `seconds` for the connection with this id, and hand it over."""
        with self._changed:
            self._changed.wait_for(lambda: connection_id in self._accepted, seconds)
            return self._accepted.pop(connection_id, None) or _disconnected_socket()

    def _accept_loop(self) -> None:
        while self._handshake_slots.acquire():
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._authenticate, args=[connection], daemon=True).start()
            except OSError:
                self._handshake_slots.release()

    def _authenticate(self, connection: socket.socket) -> None:
        with suppress(OSError), connection:
            connection.settimeout(CONNECT_SECONDS)
            nonce = secrets.token_bytes(_NONCE_BYTES)
            connection.sendall(nonce)
            hello = _read_exactly(connection, _NONCE_BYTES + _ID_BYTES)
            proof = _read_exactly(connection, _PROOF_BYTES)
            if hmac.compare_digest(proof, _sign(self._key, _CLIENT, nonce + hello)):
                connection.sendall(_sign(self._key, _SERVER, nonce + hello))
                connection_id = int.from_bytes(hello[_NONCE_BYTES:])
                with self._changed:
                    self._accepted[connection_id] = _finish_handshake(connection)
                    self._changed.notify_all()
        self._handshake_slots.release()


def enable_keepalive(connection: socket.socket, seconds: int) -> None:
    """Make a connection fail once the other machine has been silent this long, even while idle."""
    if connection.family != socket.AF_UNIX and hasattr(socket, "TCP_USER_TIMEOUT"):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * seconds)


def _sign(key: bytes, side: bytes, challenge: bytes) -> bytes:
    return hmac.digest(key, side + challenge, "sha256")


def _read_exactly(connection: socket.socket, num_bytes: int) -> bytes:
    data = b""
    while len(data) < num_bytes:
        if not (more := connection.recv(num_bytes - len(data))):
            raise ConnectionResetError
        data += more
    return data


def _finish_handshake(connection: socket.socket) -> socket.socket:
    """Set the options for normal use, and return a duplicate that outlives the caller's `with`."""
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection.dup()


def _disconnected_socket() -> socket.socket:
    ours, peer = socket.socketpair()
    peer.close()
    return ours
