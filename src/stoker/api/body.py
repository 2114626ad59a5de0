"""Reads and decodes a request's JSON body, within limits on its size and nesting."""

import codecs
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from starlette.requests import ClientDisconnect, Request

from stoker.errors import MalformedRequest, TooLarge, Unavailable
from stoker.text.template import without_surrogates

MAX_BODY_BYTES = 16 << 20
MAX_HELD_BYTES = 128 << 20
SMALL_BODY_BYTES = 64 << 10  # A body this small is accepted even past MAX_HELD_BYTES.
MAX_DEPTH = 128
# The JSON parser holds the GIL, so these bound how long it can stall every stream.
MAX_BRACKETS = 200_000
MAX_COMMAS = 2_000_000

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class BodyReader:
    """Reads request bodies, with a limit on the size of each and on the total in memory."""

    def __init__(self) -> None:
        self._held_bytes = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """Read a body, which counts against the total until the block ends."""
        # Any web page can post other content types to a local server, with no CORS preflight.
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise MalformedRequest("The Content-Type header must be application/json.")
        _check_length(int(request.headers.get("content-length", 0)))
        body = bytearray()
        has_more = True
        try:
            while has_more:
                message = await request.receive()
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                chunk, has_more = message.get("body", b""), message.get("more_body", False)
                body += chunk
                self._held_bytes += len(chunk)
                _check_length(len(body))
                if self._held_bytes > MAX_HELD_BYTES and len(body) > SMALL_BODY_BYTES:
                    raise Unavailable("Too many large requests are arriving.", "Try again later.")
            yield bytes(body)
        finally:
            self._held_bytes -= len(body)


def _check_length(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise TooLarge(f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")


def parse_fields(body: bytes) -> dict[str, Any]:
    """Decode a JSON body into its top-level fields. A field that is null counts as absent."""
    return {key: value for key, value in _decode(body).items() if value is not None}


def _decode(body: bytes) -> dict[str, Any]:
    too_deep = MalformedRequest(f"The body is nested more than {MAX_DEPTH} deep.")
    brackets = body.count(b"[") + body.count(b"{")
    if brackets > MAX_BRACKETS or body.count(b",") > MAX_COMMAS:
        raise TooLarge(
            f"The body has more than {MAX_BRACKETS:,} opening brackets or {MAX_COMMAS:,} commas."
        )
    try:
        text = body.removeprefix(codecs.BOM_UTF8).decode()
        # The standard parser lets NaN through, so that the check that refuses it names its field.
        value = json.loads(text)
    except ValueError as error:
        raise MalformedRequest(f"The body is not valid JSON: {error}.") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(value, dict):
        raise MalformedRequest("The body must be a JSON object.")
    if brackets > MAX_DEPTH and _is_too_deep(value):
        raise too_deep
    # A client that cut an emoji in half would otherwise be refused on every later turn.
    if _ESCAPED_SURROGATE.search(text):
        value = json.loads(without_surrogates(json.dumps(value, ensure_ascii=False)))
    return dict(value)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (c for v in level for c in (v.values() if isinstance(v, dict) else v))
        level = [child for child in children if isinstance(child, list | dict)]
    return bool(level)
