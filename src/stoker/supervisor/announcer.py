"""State that the supervisor keeps for all API servers, and its delivery to each of them."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from stoker.ipc.call_messages import Announcement, encode_payload
from stoker.supervisor.process import ProcessHandle

_Key = tuple[str, str]  # The name of the value's class, and the key.


class _Value(NamedTuple):
    """An encoded value, and the fd that goes with it."""

    payload: bytes
    fd: int | None


class Subscriber:
    """One API server's process, and the keys whose latest values it has not applied."""

    def __init__(self, process: ProcessHandle, keys: list[_Key]) -> None:
        self.process = process
        self.unsent = dict.fromkeys(keys)
        self.unconfirmed: _Key | None = None

    @property
    def is_current(self) -> bool:
        return not self.unsent and self.unconfirmed is None


class Announcer:
    """Keeps values by their class and a key, and gives each API server the latest of each.

    An API server has one announcement on its way at a time. So a stalled one never blocks the
    supervisor, and skips the values that were replaced meanwhile.
    """

    def __init__(self) -> None:
        self._values: dict[_Key, _Value] = {}
        self._subscribers: list[Subscriber] = []

    def announce(self, value: Struct, key: str = "", fd: int | None = None) -> None:
        """Set the value of `key`. This takes ownership of `fd`, and each API server gets a copy."""
        payload = encode_payload(value)
        self.remove(type(value), key)
        self._values[type(value).__name__, key] = _Value(payload, fd)

    def remove(self, value_type: type[Struct], key: str = "") -> None:
        """Remove the value of `key`, and close its fd."""
        full_key = value_type.__name__, key
        old = self._values.pop(full_key, None)
        if old and old.fd is not None:
            os.close(old.fd)
        for subscriber in self._subscribers:
            subscriber.unsent[full_key] = None

    def wait_until_applied(self, value_type: type[Struct], key: str = "") -> Iterator[None]:
        """Yield until every API server has applied the latest change to `key`, or has died.

        One that starts later applies it before it takes a request.
        """
        full_key = value_type.__name__, key
        while any(
            full_key in each.unsent or full_key == each.unconfirmed for each in self._subscribers
        ):
            yield

    def subscribe(self, process: ProcessHandle) -> Subscriber:
        subscriber = Subscriber(process, list(self._values))
        self._subscribers.append(subscriber)
        return subscriber

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self._subscribers.remove(subscriber)

    def send_pending(self) -> None:
        for subscriber in self._subscribers:
            if subscriber.unsent and subscriber.unconfirmed is None:
                full_key = subscriber.unconfirmed = next(iter(subscriber.unsent))
                del subscriber.unsent[full_key]
                payload, fd = self._values.get(full_key, (None, None))
                fds = [] if fd is None else [fd]
                subscriber.process.send(Announcement(*full_key, payload, bool(fds)), fds)
