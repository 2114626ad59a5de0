"""Channels: typed msgspec messages over inherited socket pairs, with no port, file or pickle."""

import errno
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Generic, NoReturn, TypeVar

import msgspec

T = TypeVar("T")

_HEADER_BYTES = 4
_READ_BYTES = 1 << 16
_MAX_FDS = 4
_PARTIAL_FRAME_SECONDS = 0.05
_PARTIAL_FRAME_GAP_SECONDS = 0.005
_UNREACHABLE_ERRNOS = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
_ENCODER = msgspec.msgpack.Encoder()


def encode_frame(message: msgspec.Struct) -> bytearray:
    """Encode a message as MessagePack, after a header that holds its length."""
    data = bytearray(_HEADER_BYTES)
    _ENCODER.encode_into(message, data, _HEADER_BYTES)
    data[:_HEADER_BYTES] = (len(data) - _HEADER_BYTES).to_bytes(_HEADER_BYTES, "little")
    return data


class FrameDecoder(Generic[T]):
    """Splits a byte stream into frames, and decodes them as the union `message_types`."""

    def __init__(self, message_types: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(message_types)
        self._buffer = bytearray()

    @property
    def has_partial_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[T]:
        """Add received bytes, and return the messages that they complete."""
        buffer = self._buffer
        buffer += data
        messages: list[T] = []
        while True:
            end = _HEADER_BYTES + int.from_bytes(buffer[:_HEADER_BYTES], "little")
            if len(buffer) < end:
                return messages
            messages.append(self._decoder.decode(buffer[_HEADER_BYTES:end]))
            del buffer[:end]


class ChannelClosed(Exception):
    """The other end of the channel has closed, or its machine is unreachable."""


class Channel(Generic[T]):
    """One end of a blocking channel. It receives the union `message_types`, and can pass fds."""

    def __init__(self, connection: socket.socket, message_types: Any) -> None:
        connection.setblocking(True)  # An embedding program may have set a default timeout.
        self._socket = connection
        self._decoder = FrameDecoder[T](message_types)
        self._inbox: deque[T] = deque()
        self._fds: deque[int] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: msgspec.Struct, fds: Sequence[int] = ()) -> None:
        data = memoryview(encode_frame(message))
        try:
            if fds:
                data = data[socket.send_fds(self._socket, [data], fds) :]
            if data:
                self._socket.sendall(data)
        except OSError as error:
            _reraise(error)

    def receive(self) -> T:
        while not self._inbox:
            self._read(0)
        return self._inbox.popleft()

    def receive_within(self, seconds: float) -> T | None:
        """Like `receive`, but return None if no data arrives for `seconds`."""
        while not self._inbox:
            if not wait_readable([self], seconds):
                return None
            self._read(0)
        return self._inbox.popleft()

    def receive_pending(self) -> list[T]:
        """Return the messages that have arrived, without blocking.

        ChannelClosed is raised only once the peer's last messages have been returned.
        """
        try:
            while True:
                self._read(socket.MSG_DONTWAIT)
        except BlockingIOError:
            pass
        except ChannelClosed:
            if not self._inbox:
                raise
        messages = list(self._inbox)
        self._inbox.clear()
        return messages

    @property
    def is_closed(self) -> bool:
        return self._socket.fileno() < 0

    def receive_whole_messages(self) -> list[T]:
        """`receive_pending`, which waits briefly for the rest of a message that is arriving.

        A socket holds little. Read only between steps, a large message would take dozens of them.
        """
        messages = self.receive_pending()
        deadline = time.monotonic() + _PARTIAL_FRAME_SECONDS
        while self._decoder.has_partial_frame and not messages and time.monotonic() < deadline:
            if not wait_readable([self], _PARTIAL_FRAME_GAP_SECONDS):
                break
            messages = self.receive_pending()
        return messages

    @property
    def has_room(self) -> bool:
        """Whether a message of some tens of kB can be sent without blocking."""
        poll = select.poll()
        poll.register(self, select.POLLOUT)
        return bool(poll.poll(0))

    @property
    def has_fd(self) -> bool:
        return bool(self._fds)

    def take_fd(self) -> int:
        """Take the next fd that came with a message. The caller must close it."""
        return self._fds.popleft()

    def wait(self, seconds: float) -> None:
        """Block for up to `seconds`, until there is data to receive or the peer has closed."""
        wait_readable([self], seconds)

    def shutdown(self) -> None:
        """Disconnect. Unlike `close`, this reaches the peer even if a fork holds the fd too."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        while self._fds:
            os.close(self._fds.pop())

    def _read(self, flags: int) -> None:
        ancillary_bytes = socket.CMSG_SPACE(4 * _MAX_FDS)
        try:
            data, ancillary, _, _ = self._socket.recvmsg(_READ_BYTES, ancillary_bytes, flags)
        except OSError as error:
            _reraise(error)
        for _, _, fds in ancillary:
            self._fds.extend(memoryview(fds).cast("i"))
        if not data:
            raise ChannelClosed
        self._inbox.extend(self._decoder.feed(data))


class BufferedChannel(Channel[T]):
    """A channel that can send without blocking: a thread sends what does not fit in the socket."""

    def __init__(self, connection: socket.socket, message_types: Any) -> None:
        super().__init__(connection, message_types)
        self._backlog: deque[bytearray] = deque()
        self._lock = threading.Lock()

    @property
    def has_backlog(self) -> bool:
        """Whether an earlier message still waits for room in the socket."""
        return bool(self._backlog)

    def send_nowait(self, message: msgspec.Struct) -> None:
        """Send or queue a message. A closed peer raises nothing here, but does on receiving."""
        data = encode_frame(message)
        with self._lock:
            if not self._backlog:
                with suppress(OSError):
                    del data[: self._socket.send(data, socket.MSG_DONTWAIT)]
                if data:
                    threading.Thread(target=self._send_backlog, daemon=True).start()
            if data:
                self._backlog.append(data)

    def _send_backlog(self) -> None:
        while True:
            with self._lock:
                data = self._backlog[0]
            with suppress(OSError):
                self._socket.sendall(data)
            with self._lock:
                self._backlog.popleft()
                if not self._backlog:
                    return


def wait_readable(channels: Iterable[Channel[Any] | socket.socket], seconds: float) -> set[int]:
    """Wait up to `seconds`, and return the fds of the channels that have data or have closed."""
    poll = select.poll()  # An embedding program may have more open files than select() allows.
    for channel in channels:
        poll.register(channel, select.POLLIN)
    return {fd for fd, _ in poll.poll(1000 * seconds)}


def _reraise(error: OSError) -> NoReturn:
    """Raise ChannelClosed if `error` means that the peer is gone, and otherwise `error`."""
    if isinstance(error, ConnectionError) or error.errno in _UNREACHABLE_ERRNOS:
        raise ChannelClosed from None
    raise error
