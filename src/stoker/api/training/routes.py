"""The routes that pause an engine, put it to sleep and update its weights, in vLLM's shapes."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from stoker.api import wire
from stoker.api.body import parse_fields
from stoker.api.context import ServingContext
from stoker.api.endpoint import Endpoint
from stoker.api.training import protocol
from stoker.api.training.server_info import describe_config
from stoker.checks import short_repr
from stoker.engine.client_input import ClientInput, convert
from stoker.engine.training.part_writer import require_free_memory
from stoker.engine.training.weight_transfer import require_checkpoint_format
from stoker.errors import Forbidden, MalformedRequest, NotFound, RequestError

C = TypeVar("C", bound=ClientInput)
# Returns the reply's body, or None for an empty one.
Handler = Callable[[ServingContext, Request], Awaitable[wire.Json | None]]

SAFETENSORS_MEDIA_TYPE = "application/octet-stream"


async def _sleep(context: ServingContext, request: Request) -> wire.Json:
    query = _read_query(request, protocol.SleepQuery)
    freed_bytes = await context.engine.training.sleep(query.level, query.mode)
    return {"status": "sleeping", "level": query.level, "freed_bytes": freed_bytes}


async def _release_kv_cache_memory(context: ServingContext, request: Request) -> wire.Json:
    freed_bytes = await context.engine.training.release_kv_cache_memory()
    return {"status": "kv_cache_released", "freed_bytes": freed_bytes}


async def _wake_up(context: ServingContext, request: Request) -> wire.Json:
    tags = request.query_params.getlist("tags") or None
    is_awake = await context.engine.training.wake_up(tags)
    return {"status": "awake" if is_awake else "sleeping", "tags": tags}


async def _is_sleeping(context: ServingContext, request: Request) -> wire.Json:
    return {"is_sleeping": context.engine.training.is_sleeping}


async def _pause(context: ServingContext, request: Request) -> wire.Json:
    query = _read_query(request, protocol.PauseQuery)
    await context.engine.training.pause(query.mode, query.clear_cache)
    return {"status": "paused"}


async def _resume(context: ServingContext, request: Request) -> wire.Json:
    await context.engine.training.resume()
    return {"status": "resumed"}


async def _is_paused(context: ServingContext, request: Request) -> wire.Json:
    return {"is_paused": context.engine.training.is_paused}


async def _abort_requests(context: ServingContext, request: Request) -> wire.Json:
    if (await _read_body(context, request, protocol.AbortRequest)).request_ids:
        raise RequestError(
            "request_ids is not supported.",
            "Leave it out to abort all requests, or close a request's connection to abort it.",
            param="request_ids",
        )
    num_requests = context.engine.shared_state.total_queue_size.num_requests
    await context.engine.training.abort_all()
    return {"status": "aborted", "aborted": num_requests}


async def _reset_prefix_cache(context: ServingContext, request: Request) -> wire.Json:
    await context.engine.training.reset_prefix_cache()
    return {"success": True}


async def _reset_image_cache(context: ServingContext, request: Request) -> None:
    """Do nothing, since an update drops whatever was computed from the earlier weights."""


async def _init_transfer(context: ServingContext, request: Request) -> wire.Json:
    body = await _read_body(context, request, protocol.InitTransferRequest)
    connecting = context.weight_transfer.connect_to_trainer(body.init_info)
    await wire.while_connected(connecting, request.receive)
    return {"message": "Weight transfer initialized"}


async def _shut_down_transfer(context: ServingContext, request: Request) -> wire.Json:
    await context.weight_transfer.disconnect_from_trainer()
    return {"message": "Weight transfer shut down"}


async def _start_update(context: ServingContext, request: Request) -> wire.Json:
    body = await _read_body(context, request, protocol.StartUpdateRequest)
    require_checkpoint_format(body.is_checkpoint_format)
    await context.engine.training.start_update()
    return {"message": "Weight update started"}


async def _update_weights(context: ServingContext, request: Request) -> wire.Json:
    transfer = context.weight_transfer
    async with transfer.failing_update_on_error():
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if media_type == SAFETENSORS_MEDIA_TYPE:
            await _stage_body(context, request)
            return {"message": "Weights updated"}
        if media_type != "application/json":
            raise MalformedRequest(
                f"The Content-Type header must be {SAFETENSORS_MEDIA_TYPE} for safetensors, or "
                "application/json for update_info."
            )
        body = await _read_body(context, request, protocol.UpdateWeightsRequest)
    await wire.while_connected(transfer.receive_tensors(body.update_info), request.receive)
    return {"message": "Weights updated"}


async def _stage_body(context: ServingContext, request: Request) -> None:
    """Add the request's body, a safetensors file, to the open update."""
    if "content-length" not in request.headers:
        raise MalformedRequest("A safetensors body needs a Content-Length header.")
    require_free_memory("The body", int(request.headers["content-length"]))
    async with context.engine.training.stage_part() as file:
        async for chunk in request.stream():
            file.write(chunk)


async def _finish_update(context: ServingContext, request: Request) -> wire.Json:
    body = await _read_body(context, request, protocol.FinishUpdateRequest)
    version = await context.engine.training.finish_update(body.weight_version)
    return {"message": "Weight update finished", "weight_version": version}


async def _update_version(context: ServingContext, request: Request) -> wire.Json:
    body = await _read_body(context, request, protocol.VersionRequest)
    await context.engine.training.set_weight_version(body.new_version)
    return {"success": True, "new_version": body.new_version}


async def _get_weight_info(context: ServingContext, request: Request) -> wire.Json:
    training = context.engine.training
    return {"weight_version": training.weight_version, "has_weights": training.has_weights}


async def _get_world_size(context: ServingContext, request: Request) -> wire.Json:
    parallel = context.config.parallel
    include_dp = _read_query(request, protocol.WorldSizeQuery).include_dp
    return {"world_size": parallel.world_size_across_dp if include_dp else parallel.world_size}


async def _collective_rpc(context: ServingContext, request: Request) -> wire.Json:
    body = await _read_body(context, request, protocol.RpcRequest)
    results = await context.weight_transfer.collective_rpc(body.method, body.args, body.kwargs)
    return {"results": results}


async def _get_server_info(context: ServingContext, request: Request) -> wire.Json:
    is_json = _read_query(request, protocol.ServerInfoQuery).config_format == "json"
    model_info = (await context.engine.get_input_processor()).model_info
    config = describe_config(context.config, model_info)
    return {"vllm_config": config if is_json else str(config), "vllm_env": {}, "system_env": {}}


def _read_query(request: Request, kind: type[C]) -> C:
    return convert(dict(request.query_params), kind)


async def _read_body(context: ServingContext, request: Request, kind: type[C]) -> C:
    """Read a JSON body. No body at all counts as an empty object."""
    headers = request.headers
    if headers.get("content-length", "0") == "0" and "transfer-encoding" not in headers:
        return convert({}, kind)
    async with context.bodies.read(request) as data:
        return await context.engine.run_in_thread(lambda: convert(parse_fields(data), kind))


def _check_allowed(context: ServingContext, request: Request) -> None:
    """Raise unless the routes are on, and the request is not from a page that the user only visits.

    Any web page can send a POST with no body and no preflight, but its browser adds an Origin.
    """
    http = context.config.http
    path = request.scope["route"].path
    if not http.dev_mode:
        raise NotFound(
            f"The route {path} is off.",
            "Start the server with VLLM_SERVER_DEV_MODE=1, which lets clients stop it from "
            "serving and replace its weights.",
        )
    origin = request.headers.get("origin")
    if origin is not None and origin not in http.cors.allowed_origins:
        raise Forbidden(
            f"A web page at {short_repr(origin)} may not call {path}.",
            "If the page is yours, name its origin in --allowed-origins.",
        )


def _endpoint(
    handler: Handler,
    summary: str,
    body: type[ClientInput] | None = None,
    query: type[ClientInput] | None = None,
) -> Endpoint:
    async def handle(context: ServingContext, request: Request) -> Response:
        _check_allowed(context, request)
        await context.engine.get_input_processor()  # It waits for the model to load.
        reply = await handler(context, request)
        return Response() if reply is None else wire.json_response(reply)

    bodies = [[body]] if body else []
    return Endpoint(handle, f"{summary} (needs VLLM_SERVER_DEV_MODE)", bodies, query)


_POST_ENDPOINTS = {
    "/sleep": _endpoint(_sleep, "Stop, and give back memory", query=protocol.SleepQuery),
    "/release_kv_cache_memory": _endpoint(_release_kv_cache_memory, "Give back the KV cache"),
    "/wake_up": _endpoint(_wake_up, "Wake from sleep", query=protocol.WakeUpQuery),
    "/pause": _endpoint(_pause, "Pause generation", query=protocol.PauseQuery),
    "/resume": _endpoint(_resume, "Resume generation"),
    "/abort_requests": _endpoint(_abort_requests, "Abort all requests", protocol.AbortRequest),
    "/reset_prefix_cache": _endpoint(_reset_prefix_cache, "Forget all cached prefixes"),
    "/reset_mm_cache": _endpoint(_reset_image_cache, "Do nothing"),
    "/reset_encoder_cache": _endpoint(_reset_image_cache, "Do nothing"),
    "/init_weight_transfer_engine": _endpoint(
        _init_transfer, "Connect to a trainer", protocol.InitTransferRequest
    ),
    "/shutdown_weight_transfer_engine": _endpoint(_shut_down_transfer, "Disconnect from it"),
    "/start_weight_update": _endpoint(_start_update, "Open an update", protocol.StartUpdateRequest),
    "/update_weights": _endpoint(
        _update_weights,
        f"Add tensors from the trainer, or from a safetensors body ({SAFETENSORS_MEDIA_TYPE})",
        protocol.UpdateWeightsRequest,
    ),
    "/finish_weight_update": _endpoint(
        _finish_update, "Install the update", protocol.FinishUpdateRequest
    ),
    "/update_weight_version": _endpoint(
        _update_version, "Rename the weights' version", protocol.VersionRequest
    ),
    "/collective_rpc": _endpoint(
        _collective_rpc, "Call reload_weights or a weight transfer method", protocol.RpcRequest
    ),
}
_GET_ENDPOINTS = {
    "/is_sleeping": _endpoint(_is_sleeping, "Tell whether the engine is asleep or paused"),
    "/is_paused": _endpoint(_is_paused, "Tell whether generation is paused"),
    "/weight_info": _endpoint(_get_weight_info, "Get the weights' version"),
    "/get_world_size": _endpoint(_get_world_size, "Count the ranks", query=protocol.WorldSizeQuery),
    "/server_info": _endpoint(
        _get_server_info, "Get the settings that trainers check", query=protocol.ServerInfoQuery
    ),
}
ROUTES = {
    **{path: {"POST": endpoint} for path, endpoint in _POST_ENDPOINTS.items()},
    **{path: {"GET": endpoint} for path, endpoint in _GET_ENDPOINTS.items()},
}
