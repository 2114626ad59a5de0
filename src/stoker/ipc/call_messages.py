"""Calls from an API server to the supervisor, and the supervisor's announcements to all of them.

A payload is any msgspec struct, and is identified by the name of its class. Keep it under
`MAX_PAYLOAD_BYTES`, and pass anything larger in an anonymous file.
"""

import msgspec
from msgspec import Struct

from stoker.errors import RequestError

MAX_PAYLOAD_BYTES = 32 << 10  # So that a send never waits for room in a stalled process's socket.


class Call(Struct, tag=True):
    """Asks the supervisor to run the handler of `kind`. It may carry an fd."""

    call_id: int
    kind: str
    payload: bytes
    has_fd: bool


class CallReply(Struct, tag=True):
    """The result of a Call, or the message and HTTP status of its error."""

    call_id: int
    payload: bytes = b""
    error: str | None = None
    status: int = 200


class Announcement(Struct, tag=True):
    """Gives an API server the new value of a key, or None if it is removed. It may carry an fd."""

    kind: str
    key: str
    payload: bytes | None
    has_fd: bool


class AnnouncementApplied(Struct, tag=True):
    """The API server's answer to an Announcement."""


def encode_payload(value: object) -> bytes:
    payload = msgspec.msgpack.encode(value)
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise RequestError(
            f"The names and paths in this call take {len(payload):,} bytes, "
            f"and the limit is {MAX_PAYLOAD_BYTES:,}."
        )
    return payload
