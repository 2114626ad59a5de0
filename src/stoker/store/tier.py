"""The one interface to a place for entries."""

from concurrent.futures import Future
from typing import Protocol, TypeVar

from stoker.messages import TierReport
from stoker.store.line import Bytes

T = TypeVar("T")


class Tier(Protocol):
    """No call blocks or raises. A future may never be done."""

    report: TierReport

    def has(self, name: bytes) -> Future[bool]: ...

    def read(self, name: bytes, size: int) -> Future[Bytes | None]: ...

    def write(self, name: bytes, payload: Bytes) -> None: ...

    def touch(self, name: bytes) -> Future[bool]:
        """Mark it as used. False if it is missing, and would be taken now."""

    def remove(self, name: bytes) -> None: ...


def at_once(value: T) -> Future[T]:
    future = Future[T]()
    future.set_result(value)
    return future
