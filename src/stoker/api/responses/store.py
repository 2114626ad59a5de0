"""Recent responses, kept in the fronts' common memory so that a later request can continue one."""

import hashlib
import threading
from collections import OrderedDict
from typing import NamedTuple

import msgspec

from stoker.engine.commons import Commons, Log
from stoker.errors import NotFound

_KEY_BYTES = 16


class Record(NamedTuple):
    """JSON. It holds its whole conversation and needs no other."""

    response: bytes
    inputs: bytes


class _Index:
    def __init__(self, log: Log) -> None:
        self.log, self._end = log, 0
        self._positions: OrderedDict[bytes, int] = OrderedDict()

    def find(self, key: bytes) -> int | None:
        log, positions = self.log, self._positions
        for position, end in log.since(self._end):
            self._end = end
            if (found := log.read(position, _KEY_BYTES)) and any(found):
                positions[found] = position
        while positions and next(iter(positions.values())) < log.oldest:
            positions.popitem(last=False)
        return positions.get(key)


class Store:
    """Each front's oldest make room for its newest. Any thread may use it."""

    def __init__(self, commons: Commons) -> None:
        self._commons, self._own = commons, commons.responses[commons.seat]
        self._indexes = [_Index(log) for log in commons.responses]
        self._lock = threading.Lock()

    def put(self, name: str, record: Record) -> None:
        with self._lock:
            self._own.append(_key(name) + msgspec.msgpack.encode(record))

    def get(self, name: str, param: str) -> Record:
        data = memoryview(self._find(name, param)[2])
        return msgspec.msgpack.decode(data[_KEY_BYTES:], type=Record)

    def delete(self, name: str, param: str) -> None:
        log, position, data = self._find(name, param)
        log.blank(position, len(data))

    def _find(self, name: str, param: str) -> tuple[Log, int, bytes]:
        key = _key(name)
        with self._lock:
            positions = [(index.log, index.find(key)) for index in self._indexes]
        for log, position in positions:
            if position is not None and (data := log.read(position) or b"").startswith(key):
                return log, position, data
        raise NotFound(
            f"The response `{name[:200]}` is not stored.",
            f"This server keeps the last {self._own.size >> 20} MiB of responses until it stops,"
            " except those made with store false. Send the whole conversation as input.",
            param=param,
        )


def _key(name: str) -> bytes:
    return hashlib.blake2b(name.encode(errors="surrogatepass"), digest_size=_KEY_BYTES).digest()
