"""Typed messages over an inherited socket pair: no port, no file and no pickle."""

import errno
import os
import select
import socket
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar

import msgspec

T = TypeVar("T")

_HEADER = 4
_READ_BYTES = 1 << 16
_MAX_DESCRIPTORS = 4
_UNREACHABLE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
_ENCODER = msgspec.msgpack.Encoder()


def frame(message: msgspec.Struct) -> bytearray:
    data = bytearray(_HEADER)
    _ENCODER.encode_into(message, data, _HEADER)
    data[:_HEADER] = (len(data) - _HEADER).to_bytes(_HEADER, "little")
    return data


class Unframer(Generic[T]):
    def __init__(self, kinds: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(kinds)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[T]:
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= (end := _HEADER + int.from_bytes(buffer[:_HEADER], "little")):
            messages.append(self._decoder.decode(buffer[_HEADER:end]))
            del buffer[:end]
        return messages


class Closed(Exception):
    """The other end has gone."""


class Channel(Generic[T]):
    """The blocking end of a channel, which receives messages of the given kinds."""

    def __init__(self, connection: socket.socket, kinds: Any) -> None:
        connection.setblocking(True)  # Whatever default timeout a host program has set.
        self._socket = connection
        self._unframer = Unframer[T](kinds)
        self._inbox: deque[T] = deque()
        self._descriptors: deque[int] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: msgspec.Struct, descriptors: Sequence[int] = ()) -> None:
        data = memoryview(frame(message))
        try:
            if descriptors:
                data = data[socket.send_fds(self._socket, [data], descriptors) :]
            if data:
                self._socket.sendall(data)
        except OSError as error:
            _translate(error)

    def receive(self) -> T:
        while not self._inbox:
            self._read(0)
        return self._inbox.popleft()

    def pending(self) -> list[T]:
        """What has arrived, without waiting. A peer's last messages come before its Closed."""
        try:
            while True:
                self._read(socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass
        except Closed:
            if not self._inbox:
                raise
        messages = list(self._inbox)
        self._inbox.clear()
        return messages

    @property
    def has_descriptor(self) -> bool:
        return bool(self._descriptors)

    def descriptor(self) -> int:
        """The next descriptor that came with a message. The caller owns it."""
        return self._descriptors.popleft()

    def wait(self, seconds: float) -> None:
        """Until there is something to receive, or the other end has gone."""
        wait_for([self], seconds)

    def hang_up(self) -> None:
        """Unlike closing, this is seen at the other end even if a fork holds a copy of ours."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _read(self, flags: int) -> None:
        room = socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
        try:
            data, extras, _, _ = self._socket.recvmsg(_READ_BYTES, room, flags)
        except OSError as error:
            _translate(error)
        for _, _, numbers in extras:
            self._descriptors.extend(memoryview(numbers).cast("i"))
        if not data:
            raise Closed
        self._inbox.extend(self._unframer.feed(data))


class Courier(Channel[T]):
    """Sending never waits: what the other end has no room for goes in the background."""

    def __init__(self, connection: socket.socket, kinds: Any) -> None:
        super().__init__(connection, kinds)
        self._backlog: deque[bytearray] = deque()
        self._lock = threading.Lock()

    def post(self, message: msgspec.Struct) -> None:
        """That the other end has gone is seen on the receiving side."""
        data = frame(message)
        with self._lock:
            if not self._backlog:
                with suppress(OSError):
                    del data[: self._socket.send(data, socket.MSG_DONTWAIT)]
                if data:
                    threading.Thread(target=self._catch_up, daemon=True).start()
            if data:
                self._backlog.append(data)

    def _catch_up(self) -> None:
        while True:
            with self._lock:
                data = self._backlog[0]
            with suppress(OSError):
                self._socket.sendall(data)
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return


def wait_for(channels: Iterable[Channel[Any] | socket.socket], seconds: float) -> set[int]:
    """The descriptors of those that have something to receive, or whose other ends have gone."""
    poll = select.poll()  # A host program may have more files open than select can number.
    for channel in channels:
        poll.register(channel, select.POLLIN)
    return {descriptor for descriptor, _ in poll.poll(1000 * seconds)}


def _translate(error: OSError) -> NoReturn:
    if isinstance(error, ConnectionError) or error.errno in _UNREACHABLE:
        raise Closed from None
    raise error
