"""The endpoints of a pooling model."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp

from stoker.api import wire
from stoker.api.body import parse_fields
from stoker.api.context import ServingContext
from stoker.api.endpoint import Endpoint, check_request_id
from stoker.api.pooling import protocol, scores, vectors
from stoker.api.pooling.response import MAX_INLINE_CHARACTERS, PoolingResponse
from stoker.api.served_routes import require_route
from stoker.engine.client_input import ClientInput
from stoker.errors import MalformedRequest

BULK_BYTES = 256 << 10  # A larger body can take seconds to tokenize.

# Takes the decoded body. It runs on the event loop if that is small, so it tokenizes nothing.
BodyHandler = Callable[[ServingContext, wire.Json, Headers], PoolingResponse]


def _make_endpoint(handle_body: BodyHandler, summary: str, *bodies: type[ClientInput]) -> Endpoint:
    """Make an endpoint like a `json_endpoint` that generates, with no thread for a small body."""

    async def handle(context: ServingContext, request: Request) -> ASGIApp:
        engine = context.engine
        require_route((await engine.get_input_processor()).model_info, request.scope["path"])
        headers = request.headers
        check_request_id(headers)
        engine.check_queue_limits()  # Before the body is read, so that a refusal costs little.
        async with context.bodies.read(request) as data:
            parsed = None
            if len(data) < 2 * MAX_INLINE_CHARACTERS:
                parsed = handle_body(context, parse_fields(data), headers)
                if parsed.is_small:
                    parsed.prepare()
                    return parsed

            def prepare() -> PoolingResponse:
                response = parsed or handle_body(context, parse_fields(data), headers)
                response.prepare()
                return response

            run = engine.run_in_bulk_thread if len(data) > BULK_BYTES else engine.run_in_thread
            return await wire.while_connected(run(prepare), request.receive)

    return Endpoint(handle, summary, [[body] for body in bodies], runs_model=True)


def _invoke(context: ServingContext, fields: wire.Json, headers: Headers) -> PoolingResponse:
    """Serve a body of /invocations by the fields that it has, and by the model's task."""
    if "query" in fields:
        return scores.rerank(context, fields, headers)
    if fields.keys() & {"queries", "text_1", "data_1"}:
        return scores.score(context, fields, headers)
    if not fields.keys() & {"input", "messages"}:
        raise MalformedRequest(
            "The body has none of input, messages, query and queries.",
            "Send that of /v1/embeddings, /classify, /pooling, /rerank or /score.",
            param="input",
        )
    task = None if "task" in fields else context.engine.pooling_processor.info.tasks[0]
    if task == "embed":
        return vectors.create_embedding(context, fields, headers)
    if task == "classify":
        return vectors.classify(context, fields, headers)
    return vectors.create_pooling(context, fields, headers)


_SCORE = _make_endpoint(scores.score, "Score documents against queries", protocol.ScoringRequest)
_RERANK = _make_endpoint(scores.rerank, "Sort documents by relevance", protocol.RerankRequest)
_INVOKE = _make_endpoint(
    _invoke, "", protocol.PoolingTaskRequest, protocol.RerankRequest, protocol.ScoringRequest
)

ENDPOINTS = {
    "/v1/embeddings": _make_endpoint(
        vectors.create_embedding, "Embed one input or several", protocol.EmbeddingRequest
    ),
    "/rerank": _RERANK,
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,
    "/score": _SCORE,
    "/v1/score": _SCORE,
    "/classify": _make_endpoint(
        vectors.classify, "Classify one input or several", protocol.InputsRequest
    ),
    "/pooling": _make_endpoint(
        vectors.create_pooling, "Run any task of a pooling model", protocol.PoolingTaskRequest
    ),
}


def with_pooling_invocations(generating: Endpoint) -> Endpoint:
    """Extend the endpoint of /invocations to pooling models."""

    async def handle(context: ServingContext, request: Request) -> ASGIApp:
        model_info = (await context.engine.get_input_processor()).model_info
        return await (_INVOKE if model_info.pooling else generating).handler(context, request)

    return generating._replace(handler=handle, bodies=[*generating.bodies, *_INVOKE.bodies])
