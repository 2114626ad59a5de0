"""The two bounds on the front's memory for images: what requests hold, and what is cached."""

import threading
from collections import OrderedDict
from collections.abc import Hashable

from stoker.errors import RequestError, Unavailable
from stoker.media.prompt import Cut

MAX_HELD_BYTES = 1 << 30
MAX_REQUEST_BYTES = 512 << 20


class Held:
    """The bytes of files and pixels that live requests hold. Use it on the event loop."""

    def __init__(self) -> None:
        self.size = 0


class Share:
    """One request's part of that."""

    def __init__(self, held: Held) -> None:
        self._held, self._size = held, 0

    def take(self, size: int) -> None:
        if self._size + size > MAX_REQUEST_BYTES:
            raise RequestError(
                f"The images take more than the limit of {MAX_REQUEST_BYTES >> 20} MiB.",
                "Send fewer.",
                param="messages",
            )
        if self._held.size + size > MAX_HELD_BYTES:
            raise Unavailable(
                f"The server holds its limit of {MAX_HELD_BYTES >> 20:,} MiB of images.",
                "Try again later.",
            )
        self._size += size
        self._held.size += size

    def give_back(self, size: int) -> None:
        self._size -= size
        self._held.size -= size

    def close(self) -> None:
        self.give_back(self._size)


class Cache:
    """The images that were cut most recently. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._size = capacity, 0
        self._cuts: OrderedDict[Hashable, Cut] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Cut | None:
        with self._lock:
            if key in self._cuts:
                self._cuts.move_to_end(key)
            return self._cuts.get(key)

    def put(self, key: Hashable, cut: Cut) -> None:
        with self._lock:
            if key not in self._cuts and cut.size <= self._capacity:
                self._cuts[key] = cut
                self._size += cut.size
                while self._size > self._capacity:
                    self._size -= self._cuts.popitem(last=False)[1].size
