"""The middleware that starts a span for each request to the model."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from stoker.api import access_log
from stoker.api.middleware import normalize_path
from stoker.engine.tracing.tracer import RequestTracer


def trace_requests(app: ASGIApp, tracer: RequestTracer, paths: Collection[str]) -> ASGIApp:
    """Wrap `app` to trace every POST to one of these paths, whether or not it is admitted."""

    async def traced(scope: Scope, receive: Receive, send: Send) -> None:
        path = normalize_path(scope["path"])
        if scope["method"] != "POST" or path not in paths:
            await app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        span = tracer.start_call(headers)
        span.set_attribute("http.route", path)

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                span.set_attribute("http.response.status_code", message["status"])
            await send(message)

        try:
            await app(scope, receive, send_and_record)
        finally:
            record = access_log.current_record()
            span.finish_call(record.response_id or headers.get("x-request-id"), record.error)

    return traced
