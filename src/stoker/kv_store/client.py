"""A rank's client for the KV store."""

import socket
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue

from stoker.ipc.channel import ChannelClosed
from stoker.kv_store.bulk_channel import BulkChannel, Bytes
from stoker.kv_store.protocol import Cancel, FromStore, ToStore

OUTBOX_BYTES = 256 << 20
INBOX_BYTES = 128 << 20
# Estimates of the memory that a queued message takes beside its payload.
_MESSAGE_BYTES = 1024
_HASH_BYTES = 64


class StoreClient:
    """Sends and receives on two threads, so that no call blocks, whatever the store's process does.

    `wakeup_socket` is readable while the inbox has messages, and after a disconnection.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.is_connected = True
        self.wakeup_socket, self._wakeup_writer = socket.socketpair()
        self.wakeup_socket.setblocking(False)
        self._wakeup_writer.setblocking(False)
        self._channel = BulkChannel[FromStore](connection, FromStore)
        self._outbox: SimpleQueue[tuple[ToStore, Bytes, int] | None] = SimpleQueue()
        # Two running totals, so that each has only one thread that changes it.
        self._queued_bytes = 0
        self._sent_bytes = 0
        self._inbox: deque[tuple[FromStore, memoryview]] = deque()
        self._inbox_bytes = 0
        self._inbox_emptied = threading.Condition()
        for loop in (self._send_loop, self._receive_loop):
            threading.Thread(target=loop, name="store", daemon=True).start()

    @property
    def has_room(self) -> bool:
        """Whether to send more blocks. An eighth of the outbox is kept for the other messages."""
        return self.is_connected and self._outbox_bytes < OUTBOX_BYTES * 7 // 8

    def send_nowait(self, message: ToStore, payload: Bytes = b"") -> bool:
        """Queue a message. Returns False if it is dropped, as the outbox is full or closed."""
        if not self.is_connected or self._outbox_bytes > OUTBOX_BYTES:
            return False
        num_hashes = 0 if isinstance(message, Cancel) else len(message.block_hashes)
        num_bytes = len(payload) + _MESSAGE_BYTES + _HASH_BYTES * num_hashes
        self._queued_bytes += num_bytes
        self._outbox.put((message, payload, num_bytes))
        return True

    def receive_pending(self) -> list[tuple[FromStore, memoryview]]:
        """Take the messages that have arrived, each with its payload."""
        with self._inbox_emptied:
            if not self._inbox_bytes:
                return []
            with suppress(BlockingIOError):
                self.wakeup_socket.recv(1)
            messages = list(self._inbox)
            self._inbox.clear()
            self._inbox_bytes = 0
            self._inbox_emptied.notify()
        return messages

    def close(self) -> None:
        with self._inbox_emptied:
            self._disconnect()
            self.wakeup_socket.close()
            self._wakeup_writer.close()

    @property
    def _outbox_bytes(self) -> int:
        return self._queued_bytes - self._sent_bytes

    def _disconnect(self) -> None:
        self.is_connected = False
        self._channel.shutdown()
        self._outbox.put(None)
        self._wake_reader(1)
        self._inbox_emptied.notify()

    def _wake_reader(self, num_bytes: int) -> None:
        """Count bytes into the inbox, and make `wakeup_socket` readable if they are the first."""
        if not self._inbox_bytes:
            with suppress(OSError):
                self._wakeup_writer.send(b"!")
        self._inbox_bytes += num_bytes

    def _send_loop(self) -> None:
        with suppress(ChannelClosed):
            for message, payload, num_bytes in iter(self._outbox.get, None):
                self._channel.send(message, [payload] if len(payload) else ())
                self._sent_bytes += num_bytes

    def _receive_loop(self) -> None:
        try:
            while self.is_connected:
                message, payload = self._channel.receive()
                with self._inbox_emptied:
                    self._inbox.append((message, payload))
                    self._wake_reader(len(payload) + _MESSAGE_BYTES)
                    self._inbox_emptied.wait_for(
                        lambda: self._inbox_bytes < INBOX_BYTES or not self.is_connected
                    )
        except ChannelClosed:
            pass
        finally:
            with self._inbox_emptied:
                self._disconnect()
