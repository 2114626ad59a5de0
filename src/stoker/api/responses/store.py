"""The store of responses. Each API key has its own, which every API server can read."""

import hashlib
import re
import secrets
import threading
import time
import weakref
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
from stoker.engine.tenant import current_tenant, tenant_names
from stoker.errors import NotFound
from stoker.logs import format_bytes

CAPACITY_BYTES = 128 << 20  # For each API server, in equal shares among the tenants.
MIN_SHARE_BYTES = 4 << 20
MAX_RECORD_BYTES = 64 << 20
TTL_SECONDS = 24 * 3600
SWEEP_SECONDS = 1.0

# The first two digits are the index of the API server that made the response.
_RESPONSE_ID = re.compile(r"resp_([0-9a-f]{2})[0-9a-f]{30}")


class Record(NamedTuple):
    """A stored response: its input items, its output items, and the response object.

    Items are JSON lines, so one turn's inputs and outputs are a prefix of the next turn's inputs.
    """

    inputs: bytes
    outputs: bytes
    response: bytes


class ResponseStore:
    """Keeps responses in shared memory. It is thread-safe, and acts for the current tenant."""

    def __init__(self, shared_state: SharedState, http: HttpConfig) -> None:
        self.is_enabled = http.store_responses
        self._server_index = shared_state.api_server_index
        self._partitions: dict[tuple[int, str], Partition] = {}
        self._owned: dict[str, OwnedPartition] = {}
        self._lock = threading.Lock()
        self._is_sweeping = False
        tenants = tenant_names(http.api_keys)
        blocks = max(CAPACITY_BYTES // len(tenants), MIN_SHARE_BYTES) // BLOCK_BYTES
        self._tenant_bytes = blocks * BLOCK_BYTES
        if not self.is_enabled:
            return
        owners = [
            (server, tenant)
            for server in range(shared_state.api_server_count)
            for tenant in tenants
        ]
        stride = Partition.size_bytes(blocks)
        memory = shared_state.map_responses(len(owners) * stride)
        for index, (server, tenant) in enumerate(owners):
            if server == self._server_index:
                self._owned[tenant] = OwnedPartition(memory, index * stride, blocks)
                self._partitions[server, tenant] = self._owned[tenant]
            else:
                self._partitions[server, tenant] = Partition(memory, index * stride, blocks)
        if any(self._owned.values()):
            self._start_sweeping()

    def new_id(self) -> str:
        return f"resp_{self._server_index:02x}{secrets.token_hex(15)}"

    def put(self, response_id: str, record: Record) -> bool:
        """Store a response under an id from `new_id`. Return False if it cannot be stored."""
        partition = self._owned.get(current_tenant.get())
        length = sum(map(len, record))
        if partition is None or length > min(self._tenant_bytes, MAX_RECORD_BYTES):
            return False
        expires = time.time() + TTL_SECONDS
        header = Header(expires, len(record.inputs), length - len(record.response), length)
        with self._lock:
            partition.add(_record_key(response_id), header, b"".join(record))
            self._start_sweeping()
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
        return self.read(response_id, param, header.outputs_end, header.length)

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
            for partition in self._owned.values():
                partition.sweep(time.time())

    def _start_sweeping(self) -> None:
        if not self._is_sweeping:
            self._is_sweeping = True
            threading.Thread(target=_sweep_forever, args=(weakref.ref(self),), daemon=True).start()

    def _find(self, response_id: str, param: str) -> tuple[Partition, Entry]:
        if match := _RESPONSE_ID.fullmatch(response_id):
            partition = self._partitions.get((int(match[1], 16), current_tenant.get()))
            entry = None if partition is None else partition.find(_record_key(response_id))
            if partition is not None and entry and time.time() < entry.header.expires:
                return partition, entry
        raise self._not_found(response_id, param)

    def _not_found(self, response_id: str, param: str) -> NotFound:
        """Make the one error for a response that never existed, is gone or is another key's."""
        policy = (
            f"This server keeps an API key's last {format_bytes(self._tenant_bytes)} of responses "
            "for "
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


def _record_key(response_id: str) -> bytes:
    return hashlib.blake2b(response_id.encode(), digest_size=KEY_BYTES).digest()
