"""The KV store's side of one rank's connection: lookups, loads and saves."""

import socket
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import Full, Queue
from typing import NamedTuple, TypeVar

from stoker.ipc.channel import ChannelClosed
from stoker.kv_store.bulk_channel import BulkChannel, Bytes
from stoker.kv_store.protocol import (
    Blocks,
    Cancel,
    Delete,
    Done,
    Fetch,
    Found,
    GroupQuery,
    Missing,
    Put,
    ToStore,
    Touch,
    join_shards,
)
from stoker.kv_store.tiers import TieredStore
from stoker.kv_store.transfer.client import pull_blocks

T = TypeVar("T")

MAX_CONCURRENT_LOADS = 4  # Bounds the memory that loads take. Lookups are not limited.
READ_AHEAD_BATCHES = 3
CANCEL_POLL_SECONDS = 0.1
_MAX_QUEUED_TOUCHES = 256  # Messages.


class _Cancelled(Exception):
    """Ends a thread whose fetch has been cancelled, or whose connection has closed."""


class _Batch(NamedTuple):
    """A message to send, and the reads for its payload: for each block, one in each namespace."""

    message: Blocks
    reads: list[list[Future[Bytes | None]]]


class Session:
    """Serves one rank. Its threads never wait on storage itself, so all can be ended."""

    def __init__(self, connection: socket.socket, store: TieredStore, rank: int = 0) -> None:
        self.rank = rank
        self.is_open = True
        self._channel = BulkChannel[ToStore](connection, ToStore)
        self._store = store
        self._active_fetch_ids: set[int] = set()
        self._load_slots = threading.Semaphore(MAX_CONCURRENT_LOADS)
        self._touches: Queue[Touch | None] = Queue(_MAX_QUEUED_TOUCHES)
        _start_thread(self._receive_loop)
        _start_thread(self._touch_loop)

    def ask_to_save(self, missing: Missing) -> None:
        with suppress(ChannelClosed):
            self._channel.send(missing)

    def _receive_loop(self) -> None:
        try:
            while True:
                self._handle_message(*self._channel.receive())
        finally:
            self.is_open = False
            self._active_fetch_ids.clear()
            self._channel.shutdown()
            with suppress(Full):
                self._touches.put_nowait(None)

    def _handle_message(self, message: ToStore, payload: memoryview) -> None:
        store = self._store
        match message:
            case Put(namespace, block_hashes, num_unsent):
                store.report.unsent_writes += num_unsent
                row_bytes = namespace.block_bytes
                for index, block_hash in enumerate(block_hashes):
                    row = payload[index * row_bytes : (index + 1) * row_bytes]
                    store.write(namespace.store_key(block_hash), row)
            case Fetch(fetch_id):
                self._active_fetch_ids.add(fetch_id)
                _start_thread(partial(self._fetch, message))
            case Cancel(fetch_id, timed_out):
                self._active_fetch_ids.discard(fetch_id)
                if timed_out:
                    store.report.late_loads += 1
            case Touch():
                with suppress(Full):
                    self._touches.put_nowait(message)
            case Delete(namespaces, block_hashes):
                for namespace in namespaces:
                    for block_hash in block_hashes:
                        store.remove(namespace.store_key(block_hash))

    def _fetch(self, fetch: Fetch) -> None:
        """Answer a Fetch, from its prefill server or from the tiers."""

        def is_active() -> bool:
            return fetch.fetch_id in self._active_fetch_ids

        if fetch.source:
            transfers = self._store.report.transfers
            pull_blocks(fetch, fetch.source, self._channel.send, is_active, transfers)
        else:
            self._fetch_from_tiers(fetch, is_active)
        self._active_fetch_ids.discard(fetch.fetch_id)
        self._channel.send(Done(fetch.fetch_id))

    def _fetch_from_tiers(self, fetch: Fetch, is_active: Callable[[], bool]) -> None:
        """Look up the longest hit, and then send its blocks."""
        started_at = time.monotonic()
        report = self._store.report
        hit_end, shared_end = find_longest_hit(
            fetch, lambda key: _wait_for(self._store.has(key), is_active)
        )
        report.lookups.observe(time.monotonic() - started_at)
        num_blocks = fetch.count_blocks(hit_end)
        self._channel.send(Found(fetch.fetch_id, hit_end, shared_end, num_blocks))
        if num_blocks:
            while not self._load_slots.acquire(timeout=CANCEL_POLL_SECONDS):
                if not is_active():
                    raise _Cancelled
            try:
                self._load(fetch, hit_end, is_active)
            finally:
                self._load_slots.release()
            report.loads.observe(time.monotonic() - started_at)

    def _load(self, fetch: Fetch, hit_end: int, is_active: Callable[[], bool]) -> None:
        """Send the blocks of a hit, up to the first of which a shard cannot be read."""
        batches = self._start_batches(fetch, hit_end)
        started = deque(islice(batches, READ_AHEAD_BATCHES))
        try:
            while started:
                batch = started[0]
                blocks: list[list[Bytes]] = []
                for reads in batch.reads:
                    results = [_wait_for(read, is_active) for read in reads]
                    shards = [shard for shard in results if shard is not None]
                    if len(shards) < len(reads):
                        break
                    blocks.append(shards)
                if blocks:
                    batch.message.block_hashes = batch.message.block_hashes[: len(blocks)]
                    self._channel.send(batch.message, [join_shards(blocks)])
                if len(blocks) < len(batch.reads):
                    return
                started.popleft()
                started.extend(islice(batches, 1))
        finally:
            for batch in started:
                for reads in batch.reads:
                    for read in reads:
                        read.cancel()

    def _start_batches(self, fetch: Fetch, hit_end: int) -> Iterator[_Batch]:
        """Split a hit into batches. A batch's reads start when it is taken from the iterator."""
        for message in fetch.split_into_batches(hit_end):
            namespaces = fetch.groups[message.group_index].namespaces
            reads = [
                [
                    self._store.read(each.store_key(block_hash), each.block_bytes)
                    for each in namespaces
                ]
                for block_hash in message.block_hashes
            ]
            yield _Batch(message, reads)

    def _touch_loop(self) -> None:
        """Apply each Touch, and tell the rank which of its blocks are missing."""
        while self.is_open and (touch := self._touches.get()):
            # The last block goes first, so that a prefix is evicted after what follows it.
            results = {
                block_hash: [
                    self._store.touch(each.store_key(block_hash)) for each in touch.namespaces
                ]
                for block_hash in reversed(touch.block_hashes)
            }
            missing = [
                block_hash
                for block_hash in touch.block_hashes
                if not all(_wait_for(each, lambda: self.is_open) for each in results[block_hash])
            ]
            if missing:
                self._channel.send(Missing(touch.group_index, missing))


def find_longest_hit(fetch: Fetch, has: Callable[[bytes], bool]) -> tuple[int, int]:
    """Return the `hit_end` and `shared_end` of a Found, with few calls to `has`.

    It checks only the first namespace, and only the edges of runs. The load finds any holes.
    """

    def has_block(query: GroupQuery, block: int) -> bool:
        return has(query.namespaces[0].store_key(fetch.block_hashes[block]))

    def find_first_missing(query: GroupQuery, stop: int) -> int:
        # All or nothing are the usual cases, so they are tried before a binary search.
        if query.start_block >= stop or not has_block(query, query.start_block):
            return min(query.start_block, stop)
        if has_block(query, stop - 1):
            return stop
        return bisect_left(
            range(stop), True, query.start_block + 1, key=lambda block: not has_block(query, block)
        )

    def has_window(query: GroupQuery, end: int) -> bool:
        window = query.needed_blocks(end)
        return all(has_block(query, block) for block in {*window[:1], *window[-1:]})

    limit = fetch.candidate_ends[-1]
    shared_end = 0
    for query in fetch.groups:
        if query.window_starts is None:
            limit = find_first_missing(query, limit)
            shared_end = limit
    windowed = [query for query in fetch.groups if query.window_starts]
    for end in reversed(fetch.candidate_ends):
        if end <= limit and all(has_window(query, end) for query in windowed):
            return end, shared_end
    return 0, shared_end


def _wait_for(future: Future[T], is_active: Callable[[], bool]) -> T:
    """Return the future's result, or raise _Cancelled once `is_active` is false."""
    while is_active():
        with suppress(TimeoutError):
            return future.result(CANCEL_POLL_SECONDS)
    raise _Cancelled


def _start_thread(work: Callable[[], None]) -> None:
    """Run `work` on a thread that ends quietly on a cancellation or a closed connection."""

    def run() -> None:
        with suppress(ChannelClosed, _Cancelled):
            work()

    threading.Thread(target=run, daemon=True).start()
