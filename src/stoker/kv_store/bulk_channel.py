"""A channel for messages with large payloads, which it sends and receives without copying them."""

import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from stoker.ipc.channel import ChannelClosed

T = TypeVar("T")
Bytes = bytes | bytearray | memoryview

_HEADER = struct.Struct("<IQ")  # The lengths of the encoded message and of the payload.


class BulkChannel(Generic[T]):
    """One end of a blocking channel. Any thread may send, but only one may receive."""

    def __init__(self, connection: socket.socket, message_types: Any) -> None:
        connection.setblocking(True)
        self._socket = connection
        self._send_lock = threading.Lock()
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(message_types)

    def send(self, message: msgspec.Struct, payload: Sequence[Bytes] = ()) -> None:
        """Send a message. The pieces of `payload` arrive as one buffer."""
        encoded = msgspec.msgpack.encode(message)
        try:
            with self._send_lock:
                self._socket.sendall(_HEADER.pack(len(encoded), sum(map(len, payload))) + encoded)
                for piece in payload:
                    self._socket.sendall(piece)
        except OSError:
            raise ChannelClosed from None

    def receive(self) -> tuple[T, memoryview]:
        """Return the next message and its payload."""
        message_bytes, payload_bytes = _HEADER.unpack(self._read_exactly(_HEADER.size))
        message = self._decoder.decode(self._read_exactly(message_bytes))
        return message, self._read_exactly(payload_bytes)

    def shutdown(self) -> None:
        """Make every call raise ChannelClosed. The fd stays open until no thread can use it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()

    def _read_exactly(self, num_bytes: int) -> memoryview:
        try:
            return read_exactly(self._socket, num_bytes)
        except (OSError, EOFError):
            raise ChannelClosed from None


def read_exactly(connection: socket.socket, num_bytes: int) -> memoryview:
    """Read this many bytes, or raise EOFError if the connection ends first."""
    data = memoryview(bytearray(num_bytes))
    unfilled = data
    while unfilled:
        if not (received := connection.recv_into(unfilled, 0, socket.MSG_WAITALL)):
            raise EOFError
        unfilled = unfilled[received:]
    return data
