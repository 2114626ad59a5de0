"""Both ends of the transfer port, on threads of this process and over real sockets."""

import os
import socket
import threading
import time
from contextlib import ExitStack, suppress

import pytest

from stoker.config import KVStoreConfig, Secret
from stoker.ipc.engine_messages import TransferSource
from stoker.ipc.store_messages import StoreReport, TransferReport
from stoker.kv_store.bulk_channel import read_exactly
from stoker.kv_store.protocol import Blocks, Fetch, GroupQuery, ShardNamespace
from stoker.kv_store.tiers import TieredStore
from stoker.kv_store.transfer import acceptor, server, wire
from stoker.kv_store.transfer.client import pull_blocks
from tests.support.server import wait_until

SECRET = Secret("of the port")
NAMESPACE = ShardNamespace(b"model", 1000)
NUM_BLOCKS = 100


class Prefill:
    """A transfer server whose worker has some blocks, and saves them only when it is asked to."""

    def __init__(self):
        self.prefix_cache = {}
        self.report = TransferReport()
        self._store = TieredStore(StoreReport())
        self._store.open(KVStoreConfig(memory_bytes=1 << 20), available_bytes=1 << 20)
        listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.address = listener.getsockname()
        server.TransferServer(self._store, self.report, self._save).start(listener, SECRET)

    def compute(self):
        """Add the blocks of a new prompt, and return them by hash."""
        blocks = {os.urandom(32): os.urandom(NAMESPACE.block_bytes) for _ in range(NUM_BLOCKS)}
        self.prefix_cache |= blocks
        return blocks

    def _save(self, missing):
        for block_hash in missing.block_hashes:
            if block := self.prefix_cache.get(block_hash):
                self._store.write(NAMESPACE.store_key(block_hash), block)


@pytest.fixture(scope="module")
def prefill():
    return Prefill()


@pytest.fixture(autouse=True)
def _without_deadlines(monkeypatch):
    monkeypatch.setattr(wire, "IO_SECONDS", 120)
    monkeypatch.setattr(server, "ARRIVAL_SECONDS", 120)
    monkeypatch.setattr(acceptor, "HANDSHAKE_SECONDS", 120)


def pull(address, blocks, secret=SECRET, seconds=600):
    """Return a transfer's outcome, and the bytes that it handed to the worker."""
    grant = wire.new_grant(int(time.time()) + seconds)
    source = TransferSource(*address, grant, Secret(wire.grant_key(secret, grant).hex()))
    fetch = Fetch(1, list(blocks), [len(blocks)], [GroupQuery([NAMESPACE], None)], source)
    received = bytearray()

    def deliver(message, payload):
        if isinstance(message, Blocks):
            assert len(payload[0]) == len(message.block_hashes) * NAMESPACE.block_bytes
            received.extend(payload[0])

    report = TransferReport()
    pull_blocks(fetch, source, deliver, lambda: True, report)
    (outcome,) = [name for name, count in report.outcomes.items() if count]
    return outcome, bytes(received)


def pull_from(serve, blocks):
    """Pull from a port of this test's own, whose one connection `serve` handles."""
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def accept():
            with listener.accept()[0] as connection, suppress(OSError, EOFError):
                serve(connection)

        thread = threading.Thread(target=accept, daemon=True)
        thread.start()
        result = pull(listener.getsockname(), blocks)
        thread.join()
        return result


def test_blocks_that_are_not_in_the_store_yet_are_asked_for(prefill):
    blocks = prefill.compute()
    assert pull(prefill.address, blocks) == ("complete", b"".join(blocks.values()))


def test_a_block_that_never_comes_ends_the_transfer_after_those_before_it(prefill, monkeypatch):
    blocks = prefill.compute()
    assert pull(prefill.address, dict(list(blocks.items())[:70]))[0] == "complete"
    prefill.prefix_cache.clear()
    monkeypatch.setattr(server, "ARRIVAL_SECONDS", 0.05)
    assert pull(prefill.address, blocks) == ("incomplete", b"".join(list(blocks.values())[:70]))


@pytest.mark.parametrize("grant", [{"secret": Secret("another")}, {"seconds": -10}])
def test_a_grant_that_is_made_up_or_expired_reads_nothing(prefill, grant):
    assert pull(prefill.address, prefill.compute(), **grant) == ("refused", b"")


def test_a_server_without_the_grants_key_is_told_no_hash_and_plants_no_block(prefill):
    heard = bytearray()

    def serve_without_key(connection):
        connection.sendall(wire.CHALLENGE.pack(wire.MAGIC, bytes(wire.NONCE_BYTES)))
        read_exactly(connection, wire.ANSWER.size)
        wire.FrameStream(connection, wire.Handshake(b"a guess", b""), b"prefill").send(b"")
        heard.extend(connection.recv(1 << 16))

    assert pull_from(serve_without_key, prefill.compute()) == ("corrupt", b"")
    assert not heard


def test_another_kind_of_server_is_sent_nothing(prefill):
    heard = bytearray()

    def greet(connection):
        connection.sendall(b"220 hello".ljust(wire.CHALLENGE.size))
        heard.extend(connection.recv(1 << 16))

    assert pull_from(greet, prefill.compute()) == ("corrupt", b"")
    assert not heard


@pytest.mark.parametrize(("fault", "outcome"), [("flip", "corrupt"), ("cut", "unreachable")])
def test_a_batch_that_the_network_damages_reaches_no_worker(prefill, fault, outcome):
    def forward(source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)

    def relay(connection):
        with socket.create_connection(prefill.address) as upstream:
            threading.Thread(target=forward, args=(connection, upstream), daemon=True).start()
            num_left = 80_000  # Within the second batch.
            while num_left:
                num_left -= len(data := upstream.recv(num_left))
                connection.sendall(data)
            if fault == "flip":
                connection.sendall(bytes([upstream.recv(1)[0] ^ 1]))
                forward(upstream, connection)
            connection.shutdown(socket.SHUT_RDWR)

    blocks = prefill.compute()
    assert pull_from(relay, blocks) == (outcome, b"".join(list(blocks.values())[:64]))


def test_idle_connections_are_bounded_and_keep_no_decode_server_out(prefill):
    num_extra = 20
    num_refused = prefill.report.refused_connections
    with ExitStack() as stack:
        for _ in range(acceptor.MAX_HANDSHAKES + num_extra):
            stack.enter_context(socket.create_connection(prefill.address))
        wait_until(lambda: prefill.report.refused_connections >= num_refused + num_extra)
        assert pull(prefill.address, prefill.compute())[0] == "complete"


@pytest.mark.parametrize("data", [b"", b"GET / HTTP/1.1\r\n".ljust(wire.ANSWER.size)])
def test_a_connection_that_proves_nothing_is_closed(prefill, monkeypatch, data):
    monkeypatch.setattr(acceptor, "HANDSHAKE_SECONDS", 120 if data else 0.05)
    with socket.create_connection(prefill.address) as connection:
        connection.sendall(data)
        assert len(connection.makefile("rb").read()) <= wire.CHALLENGE.size
