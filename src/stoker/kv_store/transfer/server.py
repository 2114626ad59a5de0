"""The prefill server's end of a transfer, which sends blocks from its KV store.

A block may not be in the store yet, since a reply can overtake its request's saves. It may also
have been dropped or evicted. So the server waits for it, and asks the workers to save it again.
"""

import asyncio
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import msgspec

from stoker.config import Secret
from stoker.ipc.store_messages import TransferReport
from stoker.kv_store.bulk_channel import Bytes
from stoker.kv_store.protocol import Blocks, Fetch, GroupQuery, Missing, join_shards
from stoker.kv_store.session import find_longest_hit
from stoker.kv_store.tiers import TieredStore
from stoker.kv_store.transfer import wire
from stoker.kv_store.transfer.acceptor import Acceptor
from stoker.kv_store.transfer.wire import BadData, FrameStream, Handshake

T = TypeVar("T")

MAX_TRANSFERS = 256  # At once. Each has a thread, and holds one batch.
MAX_FETCH_BYTES = 8 << 20  # Enough for the block hashes of three million tokens.
# How long to wait for one block: more than a step of prefill, and less than a decode server waits.
ARRIVAL_SECONDS = 1.5
RESAVE_AFTER_SECONDS = 0.02  # A save that is on its way usually takes less.
MAX_RESAVE_BYTES = 128 << 20  # Asked for at once. It must fit in a rank's outbox.
POLL_SECONDS = 0.002


class TransferServer:
    """Serves the transfer port on threads of its own."""

    def __init__(
        self,
        store: TieredStore,
        report: TransferReport,
        ask_drivers: Callable[[Missing], None],
    ) -> None:
        self._store = store
        self._report = report
        self._ask_drivers = ask_drivers
        self._slots = threading.Semaphore(MAX_TRANSFERS)

    def start(self, listener: socket.socket, port_secret: Secret) -> None:
        acceptor = Acceptor(listener, port_secret, self._start_transfer, self._report)
        threading.Thread(target=asyncio.run, args=(acceptor.run(),), daemon=True).start()

    def _start_transfer(self, connection: socket.socket, handshake: Handshake) -> None:
        if self._slots.acquire(blocking=False):
            threading.Thread(target=self._serve, args=(connection, handshake), daemon=True).start()
        else:
            self._report.refused_connections += 1
            connection.close()

    def _serve(self, connection: socket.socket, handshake: Handshake) -> None:
        # A failure is the decode server's to report. So is a Fetch that makes no sense, which must
        # not end this process.
        failures = (OSError, EOFError, BadData, ValueError, LookupError, ArithmeticError)
        try:
            with connection, suppress(*failures):
                connection.settimeout(wire.IO_SECONDS)
                stream = FrameStream(connection, handshake, b"prefill")
                stream.send(b"")  # Its tag is this end's proof.
                request = stream.receive(MAX_FETCH_BYTES)
                self._send_hit(stream, msgspec.msgpack.decode(request, type=Fetch))
        finally:
            self._slots.release()

    def _send_hit(self, stream: FrameStream, fetch: Fetch) -> None:
        """Send the longest hit. If there is none yet, the shortest is the one that is coming."""
        if not all(0 < end <= len(fetch.block_hashes) for end in fetch.candidate_ends):
            raise BadData("a hit would end outside the prompt")
        hit_end, _ = find_longest_hit(fetch, lambda key: _result(self._store.has(key)))
        hit_end = hit_end or fetch.candidate_ends[0]
        stream.send(wire.HIT_END.pack(hit_end))
        for batch in fetch.split_into_batches(hit_end):
            blocks = []
            for block_hash in batch.block_hashes:
                if not (shards := self._wait_for_block(fetch, hit_end, batch, block_hash)):
                    break
                blocks.append(shards)
            payload = join_shards(blocks)
            stream.send(payload)
            self._report.sent_bytes += len(payload)
            if len(blocks) < len(batch.block_hashes):
                return

    def _wait_for_block(
        self, fetch: Fetch, hit_end: int, batch: Blocks, block_hash: bytes
    ) -> list[Bytes] | None:
        """Return all shards of a block, or None if they do not arrive in time."""
        query = fetch.groups[batch.group_index]
        started_at = time.monotonic()
        has_asked = False
        while not (shards := self._read_block(query, block_hash)):
            waited_seconds = time.monotonic() - started_at
            if waited_seconds > ARRIVAL_SECONDS:
                return None
            if waited_seconds > RESAVE_AFTER_SECONDS and not has_asked:
                has_asked = True
                ahead = fetch.block_hashes[fetch.block_hashes.index(block_hash) : hit_end]
                num_blocks = max(1, self._max_resave_bytes // query.block_bytes)
                self._ask_drivers(Missing(batch.group_index, ahead[:num_blocks]))
            time.sleep(POLL_SECONDS)
        return shards

    @property
    def _max_resave_bytes(self) -> int:
        """More than a part of the memory tier would evict the first blocks before they are read."""
        return min(MAX_RESAVE_BYTES, self._store.memory_bytes // 4)

    def _read_block(self, query: GroupQuery, block_hash: bytes) -> list[Bytes] | None:
        shards = []
        for namespace in query.namespaces:
            read = self._store.read(namespace.store_key(block_hash), namespace.block_bytes)
            if (shard := _result(read)) is None:
                return None
            shards.append(shard)
        return shards


def _result(future: Future[T]) -> T:
    """Wait for a tier. A directory that hangs ends the transfer with a TimeoutError."""
    return future.result(ARRIVAL_SECONDS)
