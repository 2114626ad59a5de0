"""The wire format of replies: JSON bodies, errors in vLLM's form, and server-sent events."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive

from stoker import system
from stoker.errors import GenerationFailed, RequestError, Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")
Json = dict[str, Any]

RETRY_AFTER_SECONDS = 1
DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"
EVENT_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without it, nginx buffers the stream.
]

encode = msgspec.json.Encoder().encode


def json_response(value: Json, status: int = 200) -> Response:
    return Response(encode(value), status, media_type="application/json")


def encode_event(value: Json) -> bytes:
    """Encode one server-sent event."""
    return b"data: %b\n\n" % encode(value)


def encode_named_event(event: Json) -> bytes:
    """Encode one server-sent event, named by its `type`."""
    return b"event: %b\n%b" % (event["type"].encode(), encode_event(event))


def out_of_files_error() -> Unavailable:
    return Unavailable("The server is at its limit of open files.", "Try again later.")


def as_request_error(error: Exception) -> RequestError:
    """Turn any exception into the error that the client is sent. An unexpected one is logged."""
    if isinstance(error, RequestError):
        return error
    if system.is_out_of_files(error):
        return out_of_files_error()
    log.error("A request failed inside the server", exc_info=error)
    return GenerationFailed(f"Internal error ({type(error).__name__}); the server's log has more.")


def release_frames(error: BaseException | None) -> None:
    """Drop the tracebacks of an error and of those before it.

    Their frames hold the request's body, in a cycle that only a full garbage collection frees.
    """
    while error:
        earlier = error.__context__
        error.__traceback__ = error.__cause__ = error.__context__ = None
        error = earlier


def error_body(error: RequestError) -> Json:
    fields = {
        "message": str(error),
        "type": error.error_type,
        "param": error.param,
        "code": error.status,
    }
    return {"error": fields}


def error_response(error: RequestError, body: Json) -> Response:
    response = json_response(body, error.status)
    if isinstance(error, Unavailable):
        response.headers["retry-after"] = str(RETRY_AFTER_SECONDS)
    return response


async def while_connected(work: Awaitable[T], receive: Receive) -> T:
    """Await `work`, and cancel it if the client leaves first. The body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    task = asyncio.ensure_future(work)
    watcher = asyncio.create_task(watch())
    try:
        return await task
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
