"""A connection for messages with large payloads, which cross it with no copy of ours."""

import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from stoker.channel import Closed

T = TypeVar("T")
Bytes = bytes | bytearray | memoryview

_LENGTHS = struct.Struct("<IQ")


class Line(Generic[T]):
    """Both calls block. Any thread may send, and one receives."""

    def __init__(self, connection: socket.socket, kinds: Any) -> None:
        connection.setblocking(True)
        self._socket, self._sending = connection, threading.Lock()
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(kinds)

    def send(self, message: msgspec.Struct, payload: Sequence[Bytes] = ()) -> None:
        head = msgspec.msgpack.encode(message)
        try:
            with self._sending:
                self._socket.sendall(_LENGTHS.pack(len(head), sum(map(len, payload))) + head)
                for piece in payload:
                    self._socket.sendall(piece)
        except OSError:
            raise Closed from None

    def receive(self) -> tuple[T, memoryview]:
        head, payload = _LENGTHS.unpack(self._read(_LENGTHS.size))
        return self._decoder.decode(self._read(head)), self._read(payload)

    def hang_up(self) -> None:
        """Ends every call. The descriptor stays ours until no thread can use it."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()

    def _read(self, count: int) -> memoryview:
        room = whole = memoryview(bytearray(count))
        while room:
            try:
                got = self._socket.recv_into(room, 0, socket.MSG_WAITALL)
            except OSError:
                got = 0
            if not got:
                raise Closed
            room = room[got:]
        return whole
