"""Recent responses, kept in memory so that a later request can continue one."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from stoker.errors import NotFound

MAX_BYTES = 128 << 20
_OVERHEAD_BYTES = 400  # Python's, for each record.


class Record(NamedTuple):
    """JSON, so that its size is known. It holds its whole conversation and needs no other."""

    response: bytes
    inputs: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.inputs) + _OVERHEAD_BYTES


class Store:
    """Forgets what was used longest ago. Any thread may use it."""

    def __init__(self, limit: int = MAX_BYTES) -> None:
        self._limit, self._size = limit, 0
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._lock = threading.Lock()

    def put(self, name: str, record: Record) -> None:
        with self._lock:
            self._records[name] = record
            self._size += record.size
            while self._size > self._limit:
                self._size -= self._records.popitem(last=False)[1].size

    def get(self, name: str, param: str) -> Record:
        with self._lock:
            self._check(name, param)
            self._records.move_to_end(name)
            return self._records[name]

    def delete(self, name: str, param: str) -> None:
        with self._lock:
            self._check(name, param)
            self._size -= self._records.pop(name).size

    def _check(self, name: str, param: str) -> None:
        if name not in self._records:
            raise NotFound(
                f"The response `{name[:200]}` is not stored.",
                f"This server keeps the last {self._limit >> 20} MiB of responses until it stops,"
                " except those made with store false. Send the whole conversation as input.",
                param=param,
            )
