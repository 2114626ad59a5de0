"""The routes."""

import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.api import (
    access_log,
    chat,
    chat_batch,
    completions,
    invocations,
    middleware,
    monitoring,
    tokens,
    wire,
)
from stoker.api.anthropic import routes as anthropic
from stoker.api.anthropic.reply import error_body as anthropic_error
from stoker.api.body import parse_fields
from stoker.api.connection import OVERFLOW
from stoker.api.prometheus import Exporter
from stoker.api.responses import routes as responses
from stoker.api.service import Service
from stoker.api.unsupported import UNSUPPORTED
from stoker.engine.admission import Admission
from stoker.errors import NotFound, RequestError, WrongMethod

Handler = Callable[[Service, Request], Awaitable[ASGIApp]]

# With a key set, every other path needs it.
OPEN_PATHS = tuple(monitoring.OPEN_ROUTES)
MAX_REQUEST_ID = 256  # It is repeated in every chunk of a stream.

_RESPONSE = re.compile(r"^/v1/responses/[^/]+")
_STARTED = int(time.time())


def _posted(
    work: Callable[[Service, Admission, Any, Headers], ASGIApp], *, queues: bool = False
) -> Handler:
    """A route whose parsing, templating and tokenizing stay off the event loop.

    A client that leaves cancels its request, whether that waits, is being admitted or runs.
    """

    async def handle(service: Service, request: Request) -> ASGIApp:
        admission, headers = await service.engine.admission(), request.headers
        if len(headers.get("x-request-id", "")) > MAX_REQUEST_ID:
            raise RequestError(f"X-Request-Id is longer than {MAX_REQUEST_ID} characters.")
        if queues:
            service.engine.check_room()  # Before the body is read, so that a refusal costs little.
        async with service.bodies.read(request) as data:
            admitting = service.engine.off_loop(
                lambda: work(service, admission, parse_fields(data), headers)
            )
            reply = await wire.while_connected(admitting, request.receive)
        return lambda scope, receive, send: wire.while_connected(
            reply(scope, receive, send), receive
        )

    return handle


async def _models(service: Service, request: Request) -> Response:
    facts = (await service.engine.admission()).facts
    card = {
        "object": "model",
        "created": _STARTED,
        "owned_by": "stoker",
        "root": service.config.model.name,
        "parent": None,
        "max_model_len": facts.max_len,
        "permission": [],
    }
    cards = [{"id": name} | card for name in service.config.served_names]
    return wire.json_response({"object": "list", "data": cards})


ROUTES: dict[str, Mapping[str, Handler]] = {
    "/v1/completions": {"POST": _posted(completions.admit, queues=True)},
    "/v1/chat/completions": {"POST": _posted(chat.admit, queues=True)},
    "/v1/chat/completions/batch": {"POST": _posted(chat_batch.admit, queues=True)},
    "/invocations": {"POST": _posted(invocations.admit, queues=True)},
    "/v1/responses": {"POST": _posted(responses.admit, queues=True)},
    "/v1/responses/input_tokens": {"POST": _posted(responses.count_tokens)},
    "/v1/responses/{response_id}": {"GET": responses.retrieve, "DELETE": responses.delete},
    "/v1/responses/{response_id}/input_items": {"GET": responses.input_items},
    "/v1/responses/{response_id}/cancel": {"POST": responses.cancel},
    "/v1/messages": {"POST": _posted(anthropic.admit, queues=True)},
    "/v1/messages/count_tokens": {"POST": _posted(anthropic.count_tokens)},
    "/v1/models": {"GET": _models},
    "/tokenize": {"POST": _posted(tokens.tokenize)},
    "/detokenize": {"POST": _posted(tokens.detokenize)},
    "/tokenizer_info": {"GET": tokens.tokenizer_info},
    **monitoring.ROUTES,
}


def build_app(service: Service, exporter: Exporter) -> ASGIApp:
    def count(scope: Scope, status: int, seconds: float) -> None:
        # Probes and scrapes would drown the error rate of real requests.
        if (name := _route_of(scope["path"])) not in monitoring.ROUTES:
            exporter.traffic.record(name, scope["method"], status, seconds)

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        if OVERFLOW in scope.get("state", ()) and _route_of(scope["path"]) not in OPEN_PATHS:
            raise wire.out_of_files()
        scope["state"] = {"exporter": exporter}
        response = await _handler(scope["path"], scope["method"])(service, Request(scope, receive))
        await response(scope, receive, send)

    http = service.config.http
    app = middleware.answer_errors(middleware.refuse_rebinding(route, http), _error_body)
    if http.api_keys:
        app = middleware.require_key(app, http.api_keys, OPEN_PATHS)
    if (cors := http.cors).origins:
        app = CORSMiddleware(app, cors.origins, cors.methods, cors.headers, cors.credentials)
    app = access_log.observe(app, service.config, count)
    return middleware.under_root(app, http.root_path, ROUTES) if http.root_path else app


def _route_of(path: str) -> str | None:
    """The key in ROUTES. It becomes a metric's label, so it must hold nothing of a client's."""
    name = path.rstrip("/") or "/"
    if name not in ROUTES and name not in UNSUPPORTED:
        name = _RESPONSE.sub("/v1/responses/{response_id}", name)
    return name if name in ROUTES else None


def _error_body(path: str, error: RequestError) -> wire.Json:
    return (anthropic_error if path.startswith("/v1/messages") else wire.error_body)(error)


def _handler(path: str, method: str) -> Handler:
    if (name := _route_of(path)) is None:
        if remedy := UNSUPPORTED.get(path.rstrip("/")):
            raise NotFound(f"The route {path[:200]} is not supported.", remedy)
        known = ", ".join(each for each in ROUTES if not each.startswith("/page/"))
        raise NotFound(f"The route {path[:200]} does not exist.", f"Stoker has {known}.")
    handlers = ROUTES[name]
    handler = handlers.get("GET" if method == "HEAD" else method)
    if handler is None:
        raise WrongMethod(f"{path} takes {' or '.join(handlers)}, not {method}.")
    return handler
