"""A rank's end of its connection. No call waits, whatever the store's process does."""

import socket
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue

from stoker.channel import Closed
from stoker.store.line import Bytes, Line
from stoker.store.protocol import FromStore, ToStore

OUTBOX_BYTES = 256 << 20
INBOX_BYTES = 128 << 20
_MESSAGE_BYTES = 1024


class Client:
    """`bell` is readable while there is mail."""

    def __init__(self, connection: socket.socket) -> None:
        self.connected = True
        self.bell, self._ringer = socket.socketpair()
        self.bell.setblocking(False)
        self._ringer.setblocking(False)
        self._line = Line[FromStore](connection, FromStore)
        self._outbox: SimpleQueue[tuple[ToStore, Bytes, int] | None] = SimpleQueue()
        self._posted = self._sent = 0  # Each has one writer.
        self._inbox: deque[tuple[FromStore, memoryview]] = deque()
        self._held, self._emptied = 0, threading.Condition()
        for work in (self._send, self._receive):
            threading.Thread(target=work, name="store", daemon=True).start()

    @property
    def has_room(self) -> bool:
        """For payloads, which leave some for the rest."""
        return self.connected and self._posted - self._sent < OUTBOX_BYTES * 7 // 8

    def post(self, message: ToStore, payload: Bytes = b"") -> bool:
        """False if it was dropped."""
        if not self.connected or self._posted - self._sent > OUTBOX_BYTES:
            return False
        cost = len(payload) + _MESSAGE_BYTES + 64 * len(getattr(message, "keys", ()))
        self._posted += cost
        self._outbox.put((message, payload, cost))
        return True

    def mail(self) -> list[tuple[FromStore, memoryview]]:
        with self._emptied:
            if not self._held:
                return []
            with suppress(BlockingIOError):
                self.bell.recv(1)
            mail, self._held = list(self._inbox), 0
            self._inbox.clear()
            self._emptied.notify()
        return mail

    def close(self) -> None:
        with self._emptied:
            self._disconnect()
            self.bell.close()
            self._ringer.close()

    def _disconnect(self) -> None:
        self.connected = False
        self._line.hang_up()
        self._outbox.put(None)
        self._ring(1)
        self._emptied.notify()

    def _ring(self, count: int) -> None:
        if not self._held:
            with suppress(OSError):
                self._ringer.send(b"!")
        self._held += count

    def _send(self) -> None:
        with suppress(Closed):
            while item := self._outbox.get():
                self._line.send(item[0], [item[1]] if len(item[1]) else ())
                self._sent += item[2]

    def _receive(self) -> None:
        try:
            while self.connected:
                message, payload = self._line.receive()
                with self._emptied:
                    self._inbox.append((message, payload))
                    self._ring(len(payload) + _MESSAGE_BYTES)
                    self._emptied.wait_for(lambda: self._held < INBOX_BYTES or not self.connected)
        except Closed:
            pass
        finally:
            with self._emptied:
                self._disconnect()
