"""The access log: one line for each HTTP request, written when its reply ends."""

import logging
import time
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.config import Config
from stoker.engine.generation import Usage
from stoker.engine.metrics import arrival
from stoker.errors import RequestError
from stoker.logs import printable

log = logging.getLogger("stoker.access")

CLIENT_LEFT = 499  # As nginx logs it.
OUTCOME = "outcome"  # In the state of a request, if its connection has a say in it.
MAX_FIELD_CHARACTERS = 300
MAX_ERROR_CHARACTERS = 1000


@dataclass
class Outcome:
    """What a route knows of its request that the status line does not say."""

    reply_id: str | None = None
    usage: Usage | None = None
    error: RequestError | None = None  # Also one that ended a stream after its 200.


_outcome: ContextVar[Outcome] = ContextVar("outcome")


def outcome() -> Outcome:
    """That of the current request."""
    return _outcome.get()


def observe(app: ASGIApp, config: Config, count: Callable[[Scope, int, float], None]) -> ASGIApp:
    """The access log, X-Request-Id, and each request's status and seconds for `count`."""

    async def observed(scope: Scope, receive: Receive, send: Send) -> None:
        began, result = time.monotonic(), scope.get("state", {}).get(OUTCOME) or Outcome()
        sent_status, complete = CLIENT_LEFT, False
        arrival.set(began)
        _outcome.set(result)
        header_id = Headers(scope=scope).get("x-request-id")
        if config.http.request_id_headers:
            header_id = header_id or uuid.uuid4().hex

        async def sending(message: Message) -> None:
            nonlocal sent_status, complete
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                if config.http.request_id_headers and header_id:
                    header = (b"x-request-id", header_id.encode("latin-1"))
                    message["headers"] = [*message["headers"], header]
            await send(message)
            complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await app(scope, receive, sending)
        finally:
            seconds = time.monotonic() - began
            count(scope, sent_status, seconds)
            status = sent_status if complete else CLIENT_LEFT
            if config.log.access and scope["path"] not in config.log.access_skips:
                client = (scope.get("client") or ["-"])[0]
                write(client, scope["method"], scope["path"], status, seconds, result, header_id)

    return observed


def write(
    client: str,
    method: str,
    path: str,
    status: int,
    seconds: float,
    result: Outcome,
    header_id: str | None = None,
) -> None:
    """`path` is without the query, where people put keys."""
    usage, error = result.usage, result.error
    fields = {
        "client": _clipped(client),  # From X-Forwarded-For, if a local proxy sent the request.
        "method": method,
        "path": _clipped(path),
        "status": error.status if error else status,
        "duration_seconds": round(seconds, 4),
        "request_id": _clipped(result.reply_id or header_id),
        "x_request_id": _clipped(header_id),
        "prompt_tokens": usage.prompt if usage else None,
        "completion_tokens": usage.completion if usage else None,
        "cached_tokens": usage.cached if usage else None,
        "error": str(error)[:MAX_ERROR_CHARACTERS] if error else None,
    }
    line = '{client} "{method} {path}" {status} {duration_seconds:.2f} s'
    if fields["request_id"]:
        line += ", {request_id}"
    if usage:
        line += ", {prompt_tokens} prompt and {completion_tokens} completion tokens"
    if error:
        line += ": {error}"
    log.info("%s", printable(line.format_map(fields)), extra={"fields": fields})


def _clipped(text: str | None) -> str | None:
    return text and text[:MAX_FIELD_CHARACTERS]
