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
from stoker.engine.request_stream import Usage
from stoker.engine.stats import arrival_time
from stoker.errors import RequestError
from stoker.logs import escape_control_chars

log = logging.getLogger("stoker.access")

CLIENT_CLOSED_REQUEST = 499  # nginx's status for a client that disconnected.
RECORD_KEY = "access_record"  # Where a connection puts the record in a request's ASGI state.
MAX_FIELD_CHARACTERS = 300
MAX_ERROR_CHARACTERS = 1000


@dataclass
class AccessRecord:
    """What a handler adds to its request's line in the access log."""

    response_id: str | None = None
    usage: Usage | None = None
    error: RequestError | None = None  # It may have ended a stream after its 200 was sent.


_current_record: ContextVar[AccessRecord] = ContextVar("access_record")


def current_record() -> AccessRecord:
    """Return the record of the request that this task is serving."""
    return _current_record.get()


def log_requests(
    app: ASGIApp, config: Config, on_finish: Callable[[Scope, int, float], None]
) -> ASGIApp:
    """Wrap `app` to write the access log and to send the X-Request-Id header.

    `on_finish` is given each request's status and duration in seconds, for the metrics.
    """

    async def logged_app(scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()
        record = scope.get("state", {}).get(RECORD_KEY) or AccessRecord()
        sent_status = CLIENT_CLOSED_REQUEST
        is_complete = False
        arrival_time.set(started)
        _current_record.set(record)
        header_id = Headers(scope=scope).get("x-request-id")
        if config.http.enable_request_id_headers:
            header_id = header_id or uuid.uuid4().hex

        async def send_and_record(message: Message) -> None:
            nonlocal sent_status, is_complete
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                if config.http.enable_request_id_headers and header_id:
                    header = (b"x-request-id", header_id.encode("latin-1"))
                    message["headers"] = [*message["headers"], header]
            await send(message)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")

        try:
            await app(scope, receive, send_and_record)
        finally:
            seconds = time.monotonic() - started
            on_finish(scope, sent_status, seconds)
            status = sent_status if is_complete else CLIENT_CLOSED_REQUEST
            if (
                config.log.enable_access_log
                and scope["path"] not in config.log.disable_access_log_for_endpoints
            ):
                client = (scope.get("client") or ["-"])[0]
                write_line(
                    client, scope["method"], scope["path"], status, seconds, record, header_id
                )

    return logged_app


def write_line(
    client: str,
    method: str,
    path: str,
    status: int,
    seconds: float,
    record: AccessRecord,
    header_id: str | None = None,
) -> None:
    """Log one request. `path` has no query string, as people put API keys there."""
    usage, error = record.usage, record.error
    fields = {
        "client": _clip(client),  # From X-Forwarded-For, if a local proxy sent the request.
        "method": method,
        "path": _clip(path),
        "status": error.status if error else status,
        "duration_seconds": round(seconds, 4),
        "request_id": _clip(record.response_id or header_id),
        "x_request_id": _clip(header_id),
        "prompt_tokens": usage.prompt_tokens if usage else None,
        "completion_tokens": usage.completion_tokens if usage else None,
        "cached_tokens": usage.cached_tokens if usage else None,
        "error": str(error)[:MAX_ERROR_CHARACTERS] if error else None,
    }
    line = '{client} "{method} {path}" {status} {duration_seconds:.2f} s'
    if fields["request_id"]:
        line += ", {request_id}"
    if usage:
        line += ", {prompt_tokens} prompt and {completion_tokens} completion tokens"
    if error:
        line += ": {error}"
    log.info("%s", escape_control_chars(line.format_map(fields)), extra={"fields": fields})


def _clip(text: str | None) -> str | None:
    return None if text is None else text[:MAX_FIELD_CHARACTERS]
