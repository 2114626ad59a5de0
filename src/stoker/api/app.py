"""The ASGI application: the table of routes, the router, and the middleware around it."""

import time
from collections.abc import Mapping
from functools import cache
from typing import NoReturn

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from stoker.api import access_log, health, lora, middleware, page, wire
from stoker.api.anthropic import routes as anthropic
from stoker.api.anthropic.protocol import CreateMessageInput, MessagesInput, MessagesRequest
from stoker.api.anthropic.writer import error_body as anthropic_error_body
from stoker.api.connection import OVERFLOW_KEY
from stoker.api.context import ServingContext
from stoker.api.endpoint import Endpoint, json_endpoint
from stoker.api.metrics.exporter import Exporter
from stoker.api.metrics.load_header import report_load
from stoker.api.openai import chat, chat_batch, completions, invocations, tokens
from stoker.api.openapi import build_openapi
from stoker.api.pooling import routes as pooling
from stoker.api.responses import routes as responses
from stoker.api.responses.listing import InputItemsQuery
from stoker.api.responses.protocol import (
    CreateResponseInput,
    ResponsesInput,
    ResponsesRequest,
    RetrieveQuery,
)
from stoker.api.training import routes as training
from stoker.api.unsupported import UNSUPPORTED
from stoker.engine.context import EngineContext
from stoker.errors import NotFound, RequestError, Unavailable, WrongMethod

Routes = dict[str, Mapping[str, Endpoint]]  # By path template, and then by method.

_START_TIME = int(time.time())


async def _list_models(context: ServingContext, request: Request) -> Response:
    model_info = (await context.engine.get_input_processor()).model_info
    model = {
        "object": "model",
        "created": _START_TIME,
        "owned_by": "stoker",
        "root": context.config.model.name,
        "parent": None,
        "max_model_len": model_info.max_model_len,
        "permission": [],
    }
    names = context.config.served_model_names
    models = [{"id": name} | model for name in names]
    for name, adapter in context.engine.adapters.by_name.items():
        base = adapter.module.base_model_name
        parent = base if base in names else names[0]
        models.append({"id": name} | model | {"root": adapter.module.path, "parent": parent})
    return wire.json_response({"object": "list", "data": models})


async def _get_openapi(context: ServingContext, request: Request) -> Response:
    http = context.config.http
    document = await context.engine.run_in_thread(
        lambda: _encode_openapi(http.root_path, bool(http.api_keys))
    )
    return Response(document, media_type="application/json")


@cache
def _encode_openapi(root_path: str, has_api_key: bool) -> bytes:
    """Build the document at its first request, so that start-up does not pay for it."""
    return wire.encode(build_openapi(ROUTES, OPEN_PATHS, root_path, has_api_key))


_HEALTH = Endpoint(health.get_health, "Liveness: 200 unless the server is stopping", media_types=())

_OPEN_MONITORING_ROUTES: Routes = {
    "/health": {"GET": _HEALTH},
    "/ready": {
        "GET": Endpoint(
            health.get_ready, "Readiness: 200 while a worker is serving", media_types=()
        )
    },
    "/ping": {"GET": _HEALTH, "POST": _HEALTH},
    "/version": {"GET": Endpoint(health.get_version, "Get the server's version")},
    "/metrics": {
        "GET": Endpoint(health.get_metrics, "Get Prometheus metrics", media_types=["text/plain"])
    },
    "/": {"GET": Endpoint(page.get_index, "A chat and a dashboard", media_types=["text/html"])},
    **{path: {"GET": Endpoint(handler, None)} for path, handler in page.FILE_HANDLERS.items()},
}
# The HTTP metrics leave these out, as probes and scrapes would dilute the error rate.
_MONITORING_ROUTES: Routes = {
    **_OPEN_MONITORING_ROUTES,
    "/load": {"GET": Endpoint(health.get_load, "Count the requests in flight")},
    "/status": {"GET": Endpoint(health.get_status, None)},
}
# With --api-key, every other path needs the key. As in vLLM, the OpenAPI document does not.
OPEN_PATHS = (*_OPEN_MONITORING_ROUTES, "/openapi.json")

# The router tries these in order, so a fixed path comes before a template that would match it.
ROUTES: Routes = {
    "/v1/completions": {
        "POST": json_endpoint(
            completions.create_completion,
            "Continue one prompt or several",
            [completions.CompletionRequest],
            generates=True,
            can_stream=True,
        )
    },
    "/v1/chat/completions": {
        "POST": json_endpoint(
            chat.create_chat_completion,
            "Answer a conversation",
            [chat.ChatCompletionRequest],
            generates=True,
            can_stream=True,
        )
    },
    "/v1/chat/completions/batch": {
        "POST": json_endpoint(
            chat_batch.create_batch_chat_completion,
            "Answer several conversations",
            [chat_batch.BatchChatCompletionRequest],
            generates=True,
        )
    },
    "/invocations": {
        "POST": pooling.with_pooling_invocations(
            json_endpoint(
                invocations.invoke,
                "For SageMaker: a chat completion, a completion or a request to a pooling model",
                [chat.ChatCompletionRequest],
                [completions.CompletionRequest],
                generates=True,
                can_stream=True,
            )
        )
    },
    "/v1/responses": {
        "POST": json_endpoint(
            responses.create_response,
            "Create a response (OpenAI's Responses API)",
            [CreateResponseInput, ResponsesRequest],
            generates=True,
            can_stream=True,
        )
    },
    "/v1/responses/input_tokens": {
        "POST": json_endpoint(
            responses.count_tokens, "Count the input tokens of a response", [ResponsesInput]
        )
    },
    "/v1/responses/{response_id}": {
        "GET": Endpoint(
            responses.get_response,
            "Get a response, or stream a background response's events",
            query=RetrieveQuery,
            media_types=("application/json", "text/event-stream"),
        ),
        "DELETE": Endpoint(responses.delete_response, "Delete a stored response"),
    },
    "/v1/responses/{response_id}/input_items": {
        "GET": Endpoint(
            responses.get_input_items, "List a stored response's input items", query=InputItemsQuery
        )
    },
    "/v1/responses/{response_id}/cancel": {
        "POST": Endpoint(responses.cancel_response, "Cancel a background response")
    },
    "/v1/messages": {
        "POST": json_endpoint(
            anthropic.create_message,
            "Create a message (Anthropic's Messages API)",
            [CreateMessageInput, MessagesRequest],
            generates=True,
            can_stream=True,
        )
    },
    "/v1/messages/count_tokens": {
        "POST": json_endpoint(
            anthropic.count_tokens, "Count the input tokens of a message", [MessagesInput]
        )
    },
    **{path: {"POST": endpoint} for path, endpoint in pooling.ENDPOINTS.items()},
    "/v1/models": {"GET": Endpoint(_list_models, "List the served model's names and its adapters")},
    **{path: {"POST": endpoint} for path, endpoint in lora.ENDPOINTS.items()},
    "/tokenize": {
        "POST": json_endpoint(
            tokens.tokenize, "Tokenize a prompt or a conversation", [tokens.TokenizeRequest]
        )
    },
    "/detokenize": {
        "POST": json_endpoint(
            tokens.detokenize, "Turn token ids into text", [tokens.DetokenizeRequest]
        )
    },
    "/tokenizer_info": {
        "GET": Endpoint(tokens.tokenizer_info, "Get the tokenizer's settings and the chat template")
    },
    **training.ROUTES,
    **_MONITORING_ROUTES,
    "/openapi.json": {"GET": Endpoint(_get_openapi, "Get this document")},
}
_MODEL_PATHS = {
    path for path, methods in ROUTES.items() if any(each.runs_model for each in methods.values())
}


def build_app(engine_context: EngineContext, exporter: Exporter) -> ASGIApp:
    """Build the router, and wrap it in the middleware that the configuration asks for."""
    context = ServingContext.from_engine_context(engine_context)
    # This route of vLLM's would otherwise be read as the id of a stored response.
    routes = [_Route("/v1/responses/render", _MethodDispatcher(context, {}))]
    routes += [
        _Route(path, _MethodDispatcher(context, methods)) for path, methods in ROUTES.items()
    ]
    router = Router(routes, redirect_slashes=False, default=_MethodDispatcher(context, {}))
    fixed_routes = {each.path: each for each in routes if not each.param_convertors}

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        is_overflow = OVERFLOW_KEY in scope.get("state", ())
        if is_overflow and middleware.normalize_path(scope["path"]) not in OPEN_PATHS:
            raise wire.out_of_files_error()
        if context.engine.is_loading and _prefers_not_to_wait(scope):
            raise Unavailable("The model is still loading.")
        scope["state"] = {"exporter": exporter}
        if fixed := fixed_routes.get(scope["path"]):  # The router would try each pattern in turn.
            scope["route"] = fixed
            await fixed.app(scope, receive, send)
        else:
            await router(scope, receive, send)

    def count_request(scope: Scope, status: int, seconds: float) -> None:
        template = _path_template(scope, routes)
        if template not in _MONITORING_ROUTES:
            exporter.http_stats.record(template, scope["method"], status, seconds)

    http = context.config.http
    app = middleware.handle_errors(middleware.refuse_dns_rebinding(route, http), _error_body)
    if http.api_keys:
        app = middleware.require_key(app, context.engine.tenants, OPEN_PATHS)
    if (cors := http.cors).allowed_origins:
        app = CORSMiddleware(
            app,
            cors.allowed_origins,
            cors.allowed_methods,
            cors.allowed_headers,
            cors.allow_credentials,
        )
    app = report_load(app, exporter.get_load)
    if tracer := context.engine.tracer:
        from stoker.api.tracing import trace_requests

        app = trace_requests(app, tracer, _MODEL_PATHS)
    app = access_log.log_requests(app, context.config, count_request)
    return middleware.strip_root_path(app, http.root_path, ROUTES) if http.root_path else app


class _Route(Route):
    """A route that also matches with trailing slashes, where Starlette's would redirect."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        if scope["path"].endswith("/"):
            scope = {**scope, "path": middleware.normalize_path(scope["path"])}
        return super().matches(scope)


class _MethodDispatcher:
    """The ASGI app of one route. It raises 404s and 405s, so that they get JSON bodies."""

    def __init__(self, context: ServingContext, endpoints: Mapping[str, Endpoint]) -> None:
        self._context = context
        self._endpoints = endpoints

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"]
        if not self._endpoints:
            _raise_not_found(scope["path"])
        endpoint = self._endpoints.get("GET" if method == "HEAD" else method)
        if endpoint is None:
            allowed = " or ".join(self._endpoints)
            raise WrongMethod(f"{scope['path']} takes {allowed}, not {method}.")
        response = await endpoint.handler(self._context, Request(scope, receive))
        await response(scope, receive, send)


def _prefers_not_to_wait(scope: Scope) -> bool:
    """Whether a request for the model has `Prefer: wait=0`, as from a proxy with other servers."""
    preferences = Headers(scope=scope).get("prefer", "").replace(" ", "").split(",")
    is_monitoring = middleware.normalize_path(scope["path"]) in _MONITORING_ROUTES
    return "wait=0" in preferences and not is_monitoring


def _raise_not_found(path: str) -> NoReturn:
    if remedy := UNSUPPORTED.get(middleware.normalize_path(path)):
        raise NotFound(f"The route {path[:200]} is not supported.", remedy)
    unlisted = {*page.FILE_HANDLERS, *training.ROUTES}
    known = ", ".join(each for each in ROUTES if each not in unlisted)
    raise NotFound(f"The route {path[:200]} does not exist.", f"Stoker has {known}.")


def _path_template(scope: Scope, routes: list[_Route]) -> str | None:
    """Find a request's key in ROUTES. It becomes a metric label, so it holds no client's text."""
    route = scope.get("route")
    if route is None:  # Nothing matched, or middleware answered before the router ran.
        route = next((each for each in routes if each.matches(scope)[0] is Match.FULL), None)
    return route.path if route and route.path in ROUTES else None


def _error_body(path: str, error: RequestError) -> wire.Json:
    if path.startswith("/v1/messages"):
        return anthropic_error_body(error)
    return wire.error_body(error)
