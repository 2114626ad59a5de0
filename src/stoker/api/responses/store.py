"""The store of responses. Each API key has its own, which every API server can read."""

import hashlib
import re
import secrets
import threading
import time
import weakref
from itertools import accumulate
from typing import NamedTuple

from stoker.api.responses.partition import (
    BLOCK_BYTES,
    KEY_BYTES,
    Entry,
    Header,
    OwnedPartition,
    Partition,
)
from stoker.config import HttpConfig
from stoker.engine.shared_state import SharedState
from stoker.engine.tenant import current_tenant
from stoker.errors import NotFound
from stoker.logs import format_bytes

CAPACITY_BYTES = 128 << 20  # For each API server. Each tenant can count on an equal share.
MIN_SHARE_BYTES = 4 << 20
MAX_RECORD_BYTES = 64 << 20
TTL_SECONDS = 24 * 3600
SWEEP_SECONDS = 1.0

# The first two digits are the index of the API server that made the response.
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{2})[0-9a-f]{30}")


class Record(NamedTuple):
    """A stored response: its input items, its output items, the response object and its events.

    Items are JSON lines, so one turn's inputs and outputs are a prefix of the next turn's inputs.
    """

    inputs: bytes
    outputs: bytes
    response: bytes
    events: bytes = b""  # Only a background response has them, in the form of `events.py`.


class ResponseStore:
    """Keeps responses in shared memory. It is thread-safe, and acts for the current tenant."""

    def __init__(self, shared_state: SharedState, http: HttpConfig) -> None:
        self.is_enabled = http.store_responses
        self._server_index = shared_state.api_server_index
        self._partitions: dict[int, Partition] = {}  # By API server.
        self._owned: OwnedPartition | None = None
        self._lock = threading.Lock()
        self._is_sweeping = False
        # The keys of a file come and go, so their number cannot size the memory.
        num_shares = 1 if http.api_key_file else max(len(set(http.api_keys)), 1)
        share_blocks = max(CAPACITY_BYTES // num_shares, MIN_SHARE_BYTES) // BLOCK_BYTES
        blocks = num_shares * share_blocks
        self._capacity_bytes = blocks * BLOCK_BYTES
        self.max_record_bytes = min(share_blocks * BLOCK_BYTES, MAX_RECORD_BYTES)
        if not self.is_enabled:
            return
        stride = Partition.size_bytes(blocks)
        memory = shared_state.map_region(shared_state.api_server_count * stride)
        for server in range(shared_state.api_server_count):
            if server == self._server_index:
                self._owned = OwnedPartition(memory, server * stride, blocks)
                self._partitions[server] = self._owned
            else:
                self._partitions[server] = Partition(memory, server * stride, blocks)
        if self._owned:
            self._start_sweeping()

    def new_id(self) -> str:
        return f"resp_{self._server_index:02x}{secrets.token_hex(15)}"

    def put(self, response_id: str, record: Record) -> bool:
        """Store a response under an id from `new_id`. Return False if it cannot be stored."""
        partition = self._owned
        inputs_end, outputs_end, response_end, length = accumulate(map(len, record))
        if partition is None or length > self.max_record_bytes:
            return False
        expires = time.time() + TTL_SECONDS
        header = Header(
            expires, inputs_end, outputs_end, response_end, length, _current_tenant_id()
        )
        with self._lock:
            partition.add(record_key(response_id), header, b"".join(record))
            self._start_sweeping()
        return True

    def has(self, response_id: str) -> bool:
        try:
            self._find(response_id, "")
        except NotFound:
            return False
        return True

    def check(self, response_id: str, param: str) -> Header:
        """Return a response's header.

        Like the methods below, it raises NotFound, naming `param`, if the response is not stored.
        """
        return self._find(response_id, param)[1].header

    def read(self, response_id: str, param: str, start: int, stop: int) -> bytes:
        """Read a range of a response's record, in the offsets of its header."""
        partition, entry = self._find(response_id, param)
        if (data := partition.read(entry, start, stop)) is None:
            raise self._not_found(response_id, param)
        return data

    def read_response(self, response_id: str, param: str) -> bytes:
        header = self.check(response_id, param)
        return self.read(response_id, param, header.outputs_end, header.response_end)

    def delete(self, response_id: str, param: str) -> None:
        partition, entry = self._find(response_id, param)
        if isinstance(partition, OwnedPartition):
            with self._lock:
                partition.remove(entry.key)
        else:
            partition.mark_deleted(entry)

    def sweep(self) -> None:
        """Clear the responses that have expired or were deleted through another API server."""
        with self._lock:
            if self._owned is not None:
                self._owned.sweep(time.time())

    def _start_sweeping(self) -> None:
        if not self._is_sweeping:
            self._is_sweeping = True
            threading.Thread(target=_sweep_forever, args=(weakref.ref(self),), daemon=True).start()

    def _find(self, response_id: str, param: str) -> tuple[Partition, Entry]:
        if (index := owner_index(response_id)) is not None:
            partition = self._partitions.get(index)
            entry = None if partition is None else partition.find(record_key(response_id))
            if partition is not None and entry and time.time() < entry.header.expires:
                return partition, entry
        raise self._not_found(response_id, param)

    def _not_found(self, response_id: str, param: str) -> NotFound:
        """Make the one error for a response that never existed, is gone or is another key's."""
        policy = (
            f"This server keeps the last {format_bytes(self._capacity_bytes)} of responses for "
            f"{TTL_SECONDS / 3600:g} hours, except those made with store false."
            if self.is_enabled
            else "This server stores no responses: VLLM_ENABLE_RESPONSES_API_STORE is 0."
        )
        return NotFound(
            f"The response `{response_id[:200]}` is not stored.",
            f"{policy} Send the whole conversation as input.",
            param=param,
        )


def _sweep_forever(reference: weakref.ref[ResponseStore]) -> None:
    """Sweep the store periodically. The reference is weak, so that an unused store is freed."""
    while (store := reference()) is not None:
        store.sweep()
        del store
        time.sleep(SWEEP_SECONDS)


def owner_index(response_id: str) -> int | None:
    """The index of the API server that made a response, or None if this is no response's id."""
    match = _RESPONSE_ID.fullmatch(response_id)
    return int(match[1], 16) if match else None


def record_key(response_id: str) -> bytes:
    """Return the current tenant's key for a response. No other tenant's can find it."""
    name = f"{current_tenant.get()}:{response_id}"
    return hashlib.blake2b(name.encode(), digest_size=KEY_BYTES).digest()


def _current_tenant_id() -> int:
    digest = hashlib.blake2b(current_tenant.get().encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
