"""The protocol of the transfer port, on which each end proves itself to the other.

A prefill server makes a grant for each request, and with it a key that only that server can derive
again. The decode server gets both through the request's ticket. After a handshake of fixed size,
each frame has a tag that covers its content, its direction and its place in the connection.
"""

import hmac
import os
import socket
import struct
import time
from typing import Literal, NamedTuple

from blake3 import blake3

from stoker.config import Secret
from stoker.kv_store.bulk_channel import Bytes, read_exactly

MAGIC = b"STOKERT1"  # The last character is the protocol's version.
NONCE_BYTES = 16
KEY_BYTES = 32
IO_SECONDS = 5  # Of silence, after which either end gives up.

_GRANT = struct.Struct(f"<{NONCE_BYTES}sQ")  # A nonce, and the Unix time at which it expires.
CHALLENGE = struct.Struct(f"<8s{NONCE_BYTES}s")  # The magic and the prefill server's nonce.
# The magic, the grant, the decode server's nonce, and the proof that it has the grant's key.
ANSWER = struct.Struct(f"<8s{_GRANT.size}s{NONCE_BYTES}s{KEY_BYTES}s")
_FRAME_HEADER = struct.Struct(f"<Q{KEY_BYTES}s")  # The payload's length, and the tag.
HIT_END = struct.Struct("<Q")

Side = Literal[b"prefill", b"decode"]


class BadData(Exception):
    """The other end has sent what the protocol does not allow, or the network has changed it."""


class Handshake(NamedTuple):
    """A grant's key and the nonces of one connection, from which its other keys follow."""

    key: bytes
    nonces: bytes

    def derive(self, purpose: bytes) -> bytes:
        return hmac.digest(self.key, self.nonces + purpose, "sha256")

    @property
    def proof(self) -> bytes:
        return self.derive(b"proof")


def new_grant(expires_at: int) -> bytes:
    return _GRANT.pack(os.urandom(NONCE_BYTES), expires_at)


def has_expired(grant: bytes) -> bool:
    expires_at: int = _GRANT.unpack(grant)[1]
    return expires_at < time.time()


def grant_key(port_secret: Secret, grant: bytes) -> bytes:
    return hmac.digest(port_secret.value.encode(), grant, "sha256")


class FrameStream:
    """One end of a connection after its handshake. Calls raise OSError, EOFError or BadData."""

    def __init__(self, connection: socket.socket, handshake: Handshake, side: Side) -> None:
        self._socket = connection
        self._send_key = handshake.derive(side)
        self._receive_key = handshake.derive(b"decode" if side == b"prefill" else b"prefill")
        self._num_sent = 0
        self._num_received = 0
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def send(self, payload: Bytes) -> None:
        tag = _tag(self._send_key, self._num_sent, payload)
        self._num_sent += 1
        self._socket.sendall(_FRAME_HEADER.pack(len(payload), tag))
        self._socket.sendall(payload)

    def receive(self, max_bytes: int) -> memoryview:
        num_bytes, tag = _FRAME_HEADER.unpack(read_exactly(self._socket, _FRAME_HEADER.size))
        if num_bytes > max_bytes:
            raise BadData("a frame is too long")
        payload = read_exactly(self._socket, num_bytes)
        if not hmac.compare_digest(tag, _tag(self._receive_key, self._num_received, payload)):
            raise BadData("a frame fails its check")
        self._num_received += 1
        return payload


def _tag(key: bytes, index: int, payload: Bytes) -> bytes:
    return blake3(index.to_bytes(8), key=key).update(payload).digest()
