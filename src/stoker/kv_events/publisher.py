"""One replica's stream of events: numbered batches, their replay, and new subscribers."""

import time
from collections import deque
from itertools import islice

import msgspec
import zmq

from stoker.config import KVEventsConfig, ReplicaEndpoints
from stoker.kv_events.messages import ToPublisher
from stoker.kv_events.mirror import CacheMirror
from stoker.kv_events.sockets import Socket, actual_endpoint, open_socket
from stoker.kv_events.wire import Event, EventBatch

# These bound how often new subscribers make the others receive the whole cache again.
MIN_ANNOUNCE_INTERVAL_SECONDS = 1
ANNOUNCED_BLOCKS_PER_SECOND = 10_000

_NUMBER_BYTES = 8
_END_OF_REPLAY = (-1).to_bytes(_NUMBER_BYTES, signed=True)
_SUBSCRIBE = b"\x01"  # The first byte of a subscription, which its topic prefix follows.


class ReplicaPublisher:
    """Publishes the changes of one replica's prefix cache."""

    def __init__(self, config: KVEventsConfig, replica: int, next_numbers: memoryview) -> None:
        """`next_numbers` has each replica's next sequence number, and outlives this process."""
        events, replay = config.endpoints[replica]
        self._replica = replica
        self._next_numbers = next_numbers
        self._topic = config.topic.encode()
        self._mirror = CacheMirror(config.use_int_block_hashes)
        # The payloads of the latest batches. Every peer's queue shares a frame's memory.
        self._buffer: deque[zmq.Frame] = deque(maxlen=config.buffer_steps if replay else 0)
        self._whole_cache: zmq.Frame | None = None  # Kept until the cache changes.
        self._has_new_subscriber = False
        self._next_announce_time = 0.0

        self._events_socket = open_socket(zmq.XPUB, events, config.hwm)
        self._replay_socket: Socket | None = None
        if replay:
            # ZeroMQ learns late that a queue has emptied, so there is room for two whole replays.
            self._replay_socket = open_socket(zmq.ROUTER, replay, 2 * (config.buffer_steps + 2))
            replay = actual_endpoint(self._replay_socket, replay)
        self.endpoints = ReplicaEndpoints(actual_endpoint(self._events_socket, events), replay)
        if self._next_number:  # What the last publisher announced is not known.
            self._publish(self._describe_whole_cache())

    @property
    def sockets(self) -> list[Socket]:
        return [each for each in (self._events_socket, self._replay_socket) if each]

    def handle_report(self, report: ToPublisher) -> None:
        if events := self._mirror.apply(report):
            self._whole_cache = None
            self._publish(self._encode(events))

    def serve_peers(self) -> None:
        """Take one message from each socket that has one, and announce the cache if that is due."""
        if self._events_socket.poll(0):
            message = self._events_socket.recv()
            if message.startswith(_SUBSCRIBE) and self._topic.startswith(message[1:]):
                self._has_new_subscriber = True
        if self._has_new_subscriber and time.monotonic() >= self._next_announce_time:
            self._announce_whole_cache()
        if self._replay_socket and self._replay_socket.poll(0):
            match self._replay_socket.recv_multipart():
                case [peer, b"", first] if len(first) == _NUMBER_BYTES:
                    self._replay(self._replay_socket, peer, int.from_bytes(first))

    @property
    def _next_number(self) -> int:
        return self._next_numbers[self._replica]

    def _announce_whole_cache(self) -> None:
        """Bring a subscriber that has joined or reconnected up to date, with no need for replay."""
        self._has_new_subscriber = False
        self._publish(self._describe_whole_cache())
        seconds = self._mirror.num_blocks / ANNOUNCED_BLOCKS_PER_SECOND
        self._next_announce_time = time.monotonic() + max(seconds, MIN_ANNOUNCE_INTERVAL_SECONDS)

    def _publish(self, payload: zmq.Frame) -> None:
        number = self._next_number
        self._next_numbers[self._replica] += 1  # First, so that a crash cannot repeat a number.
        self._buffer.append(payload)
        self._events_socket.send_multipart([self._topic, number.to_bytes(_NUMBER_BYTES), payload])

    def _replay(self, socket: Socket, peer: bytes, first: int) -> None:
        """Send the batches from number `first` on, or the whole cache if some of them are gone."""
        oldest = self._next_number - len(self._buffer)
        if first < oldest:
            batches = [(self._next_number - 1, self._describe_whole_cache())]
        else:
            num_skipped = min(first - oldest, len(self._buffer))
            batches = list(enumerate(islice(self._buffer, num_skipped, None), first))
        for number, payload in batches:
            socket.send_multipart([peer, b"", self._topic, number.to_bytes(_NUMBER_BYTES), payload])
        socket.send_multipart([peer, b"", b"", _END_OF_REPLAY, b""])

    def _describe_whole_cache(self) -> zmq.Frame:
        if self._whole_cache is None:
            self._whole_cache = self._encode(self._mirror.describe_all())
        return self._whole_cache

    def _encode(self, events: list[Event]) -> zmq.Frame:
        batch = EventBatch(time.time(), events, self._replica)
        return zmq.Frame(msgspec.msgpack.encode(batch), copy=True)
