"""The description of an endpoint, from which both the router and /openapi.json are built."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp

from stoker.api import wire
from stoker.api.body import parse_fields
from stoker.api.context import ServingContext
from stoker.api.served_routes import require_route
from stoker.engine.client_input import ClientInput
from stoker.engine.input_processor import InputProcessor
from stoker.errors import RequestError

MAX_REQUEST_ID_CHARACTERS = 256  # The id is repeated in every chunk of a stream.

Handler = Callable[[ServingContext, Request], Awaitable[ASGIApp]]
# Takes the decoded body. It runs in a thread, so it may render templates and tokenize.
BodyHandler = Callable[[ServingContext, InputProcessor, wire.Json, Headers], ASGIApp]
# The structs that together declare the fields of a body.
BodyTypes = Sequence[type[ClientInput]]


class Endpoint(NamedTuple):
    """One method of a route."""

    handler: Handler
    summary: str | None  # None keeps a private endpoint out of /openapi.json.
    bodies: Sequence[BodyTypes] = ()  # The alternative forms of its JSON body.
    query: type[ClientInput] | None = None
    media_types: Sequence[str] = ("application/json",)  # Of a successful reply.
    runs_model: bool = False  # If so, its requests are traced.


def check_request_id(headers: Headers) -> None:
    if len(headers.get("x-request-id", "")) > MAX_REQUEST_ID_CHARACTERS:
        raise RequestError(f"X-Request-Id is longer than {MAX_REQUEST_ID_CHARACTERS} characters.")


def json_endpoint(
    handle_body: BodyHandler,
    summary: str,
    *bodies: BodyTypes,
    generates: bool = False,
    can_stream: bool = False,
) -> Endpoint:
    """Make an endpoint that reads a JSON body, and decodes and handles it off the event loop.

    One that `generates` is refused by a pooling model, and while the engine's queue is full. A
    client that disconnects cancels its request, whether that waits, is being processed or runs.
    """

    async def handle(context: ServingContext, request: Request) -> ASGIApp:
        input_processor = await context.engine.get_input_processor()
        headers = request.headers
        check_request_id(headers)
        if generates:
            require_route(input_processor.model_info, request.scope["path"])
            # Before the body is read, so that a refusal costs little.
            context.engine.check_queue_limits()
        async with context.bodies.read(request) as data:
            processing = context.engine.run_in_thread(
                lambda: handle_body(context, input_processor, parse_fields(data), headers)
            )
            response = await wire.while_connected(processing, request.receive)
        return lambda scope, receive, send: wire.while_connected(
            response(scope, receive, send), receive
        )

    media_types = ["application/json", "text/event-stream"] if can_stream else ["application/json"]
    return Endpoint(handle, summary, bodies, media_types=media_types, runs_model=generates)
