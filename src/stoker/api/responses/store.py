"""Stored responses. Each API key has its own, which every API server can read."""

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
from stoker.engine.commons import Commons
from stoker.engine.tenant import current_tenant, tenant_names
from stoker.errors import NotFound
from stoker.logs import size

CAPACITY_BYTES = 128 << 20  # For each API server, in equal shares among the tenants.
MIN_SHARE_BYTES = 4 << 20
MAX_RECORD_BYTES = 64 << 20
TTL_SECONDS = 24 * 3600
SWEEP_SECONDS = 1.0

# The first two digits are the seat of the API server that made the response.
_ID = re.compile(r"resp_([0-9a-f]{2})[0-9a-f]{30}")


class Record(NamedTuple):
    """Items are lines of JSON, so a turn's inputs and outputs are a prefix of the next's inputs."""

    inputs: bytes
    outputs: bytes
    response: bytes


class Store:
    """Every call acts for the current tenant. Any thread may use it."""

    def __init__(self, commons: Commons, http: HttpConfig) -> None:
        self.enabled, self._seat = http.store_responses, commons.seat
        self._partitions: dict[tuple[int, str], Partition] = {}
        self._owned: dict[str, OwnedPartition] = {}
        self._lock = threading.Lock()
        self._sweeping = False
        tenants = tenant_names(http.api_keys)
        blocks = max(CAPACITY_BYTES // len(tenants), MIN_SHARE_BYTES) // BLOCK_BYTES
        self._share_bytes = blocks * BLOCK_BYTES
        if not self.enabled:
            return
        places = [(seat, tenant) for seat in range(commons.seats) for tenant in tenants]
        stride = Partition.size(blocks)
        memory = commons.map_responses(len(places) * stride)
        for index, (seat, tenant) in enumerate(places):
            if seat == self._seat:
                self._owned[tenant] = OwnedPartition(memory, index * stride, blocks)
                self._partitions[seat, tenant] = self._owned[tenant]
            else:
                self._partitions[seat, tenant] = Partition(memory, index * stride, blocks)
        if any(self._owned.values()):
            self._start_sweeping()

    def new_id(self) -> str:
        return f"resp_{self._seat:02x}{secrets.token_hex(15)}"

    def put(self, name: str, record: Record) -> bool:
        """Whether it was stored. `name` is from `new_id`."""
        partition, length = self._owned.get(current_tenant.get()), sum(map(len, record))
        if partition is None or length > min(self._share_bytes, MAX_RECORD_BYTES):
            return False
        expires = time.time() + TTL_SECONDS
        header = Header(expires, len(record.inputs), length - len(record.response), length)
        with self._lock:
            partition.add(_key(name), header, b"".join(record))
            self._start_sweeping()
        return True

    def check(self, name: str, param: str) -> Header:
        """Raises NotFound, as do the methods below, unless the response is stored."""
        return self._find(name, param)[1].header

    def read(self, name: str, param: str, start: int, stop: int) -> bytes:
        """A range of its record, in the offsets of its header."""
        partition, entry = self._find(name, param)
        if (data := partition.read(entry, start, stop)) is None:
            raise self._not_found(name, param)
        return data

    def response(self, name: str, param: str) -> bytes:
        header = self.check(name, param)
        return self.read(name, param, header.outputs_end, header.length)

    def delete(self, name: str, param: str) -> None:
        partition, entry = self._find(name, param)
        if isinstance(partition, OwnedPartition):
            with self._lock:
                partition.remove(entry.key)
        else:
            partition.mark_deleted(entry)

    def sweep(self) -> None:
        """Clears what has expired, and what was deleted through another API server."""
        with self._lock:
            for partition in self._owned.values():
                partition.sweep(time.time())

    def _start_sweeping(self) -> None:
        if not self._sweeping:
            self._sweeping = True
            threading.Thread(target=_sweep_forever, args=(weakref.ref(self),), daemon=True).start()

    def _find(self, name: str, param: str) -> tuple[Partition, Entry]:
        if match := _ID.fullmatch(name):
            partition = self._partitions.get((int(match[1], 16), current_tenant.get()))
            entry = None if partition is None else partition.find(_key(name))
            if partition is not None and entry and time.time() < entry.header.expires:
                return partition, entry
        raise self._not_found(name, param)

    def _not_found(self, name: str, param: str) -> NotFound:
        """The same whether it never existed, is gone, or is another key's."""
        policy = (
            f"This server keeps an API key's last {size(self._share_bytes)} of responses for "
            f"{TTL_SECONDS / 3600:g} hours, except those made with store false."
            if self.enabled
            else "This server stores no responses: VLLM_ENABLE_RESPONSES_API_STORE is 0."
        )
        return NotFound(
            f"The response `{name[:200]}` is not stored.",
            f"{policy} Send the whole conversation as input.",
            param=param,
        )


def _sweep_forever(reference: weakref.ref[Store]) -> None:
    """The reference is weak, so that a closed `LLM` frees its store."""
    while (store := reference()) is not None:
        store.sweep()
        del store
        time.sleep(SWEEP_SECONDS)


def _key(name: str) -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=KEY_BYTES).digest()
