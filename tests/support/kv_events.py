"""A subscriber to KV cache events, written as a router's is: from the wire format alone."""

import json
import re

import msgspec
import zmq

from tests.support.server import wait_until

END_OF_REPLAY = b"\xff" * 8


def events_flags(**keys):
    """The flags of a server that publishes and replays on free ports of loopback."""
    free = "tcp://127.0.0.1:*"
    keys = {"enable_kv_cache_events": True, "endpoint": free, "replay_endpoint": free} | keys
    return "--kv-events-config", json.dumps(keys)


def find_endpoints(server, replica=0):
    """The addresses of a replica's events and of their replay, from the server's log."""
    pattern = rf"events of replica {replica} \w+ ([^\s,]+)(?:, with replay on (\S+))?"
    return re.search(pattern, server.log).groups()


class CacheView:
    """The blocks that a series of batches describes. A redundant event fails the test."""

    def __init__(self):
        self.blocks = {}  # The parent's hash and the tokens, by group and hash.
        self.batches = {}  # By sequence number.
        self.last_number = -1

    def apply(self, number, payload):
        assert number > self.last_number
        self.last_number = number
        self.batches[number] = _, events, _ = msgspec.msgpack.decode(payload)
        for event in events:
            if event["type"] == "AllBlocksCleared":
                self.blocks.clear()
            elif event["type"] == "BlockRemoved":
                for block_hash in event["block_hashes"]:
                    del self.blocks[event["group_idx"], block_hash]
            else:
                self._store(event)

    def events_since(self, number):
        """The events of the batches after this one."""
        return [
            event for n, (_, events, _) in self.batches.items() if n > number for event in events
        ]

    def count_cached(self, prompt):
        """How many leading tokens the first group holds, as a router finds it: by their ids."""
        children = {content: key for (group, key), content in self.blocks.items() if group == 0}
        count, parent = 0, None
        while parent := children.get((parent, tuple(prompt[count : count + 16]))):
            count += 16
        return count

    def _store(self, event):
        group, size, parent = event["group_idx"], event["block_size"], event["parent_block_hash"]
        assert len(event["token_ids"]) == size * len(event["block_hashes"])
        for index, block_hash in enumerate(event["block_hashes"]):
            assert (group, block_hash) not in self.blocks
            tokens = tuple(event["token_ids"][index * size : (index + 1) * size])
            self.blocks[group, block_hash] = parent, tokens
            parent = block_hash


class Subscriber(CacheView):
    """Follows one replica's events. It reads them only while `follow_until` runs."""

    def __init__(self, endpoint, replay_endpoint=None, *, binds=False):
        super().__init__()
        self.topics = set()
        self._replay_endpoint = replay_endpoint
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.subscribe(b"")
        (self._socket.bind if binds else self._socket.connect)(endpoint)
        self.endpoint = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close(linger=0)

    def follow_until(self, condition):
        def poll():
            while self._socket.poll(0):
                self._receive()
            return condition()

        wait_until(poll)

    def wait_joined(self):
        """Wait for the announcement of the whole cache, which every new subscriber gets."""
        self.follow_until(lambda: any(map(_starts_afresh, self.batches.values())))
        return self

    def _receive(self):
        topic, number, payload = self._socket.recv_multipart()
        number = int.from_bytes(number)
        self.topics.add(topic)
        has_gap = number > self.last_number + 1
        if has_gap and not _starts_afresh(msgspec.msgpack.decode(payload)):
            if self.last_number < 0 or not self._replay_endpoint:
                return  # It has just connected, and the whole cache is about to be announced.
            for batch in replay(self._replay_endpoint, self.last_number + 1):
                self.apply(*batch)
        if number > self.last_number or not self._replay_endpoint:
            self.apply(number, payload)


def replay(endpoint, first):
    """Ask for the batches from number `first` on, and return each one's number and payload."""
    batches = []
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        socket.setsockopt(zmq.LINGER, 0)
        socket.setsockopt(zmq.RCVTIMEO, 60_000)
        socket.connect(endpoint)
        socket.send_multipart([b"", first.to_bytes(8)])
        while (frames := socket.recv_multipart()) != [b"", b"", END_OF_REPLAY, b""]:
            _, _, number, payload = frames
            batches.append((int.from_bytes(number), payload))
    return batches


def _starts_afresh(batch):
    return batch[1][0]["type"] == "AllBlocksCleared"
