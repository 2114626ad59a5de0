"""The routes that load and unload LoRA adapters."""

from typing import TypeVar

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from stoker.api.body import parse_fields
from stoker.api.context import ServingContext
from stoker.api.endpoint import Endpoint
from stoker.config import LoraModule
from stoker.engine.client_input import ClientInput, convert
from stoker.errors import NotFound

B = TypeVar("B", bound=ClientInput)


class LoadLoraAdapterRequest(ClientInput, kw_only=True):
    """An adapter to load. `lora_path` is a directory on the server, or a Hugging Face model id."""

    lora_name: str
    lora_path: str
    load_inplace: bool = False  # Whether it may replace the adapter of that name.


class UnloadLoraAdapterRequest(ClientInput, kw_only=True):
    """An adapter to unload. Requests that are running with it finish."""

    lora_name: str


async def load_adapter(context: ServingContext, request: Request) -> Response:
    body = await _read_body(context, request, LoadLoraAdapterRequest)
    module = LoraModule(body.lora_name, body.lora_path)
    with context.engine.delay_drain():
        await context.engine.adapters.load(module, may_replace=body.load_inplace)
    return PlainTextResponse(f"Success: LoRA adapter '{module.name}' added successfully.")


async def unload_adapter(context: ServingContext, request: Request) -> Response:
    name = (await _read_body(context, request, UnloadLoraAdapterRequest)).lora_name
    await context.engine.adapters.unload(name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


async def _read_body(context: ServingContext, request: Request, body_type: type[B]) -> B:
    """Refuse the route unless it is switched on, and wait for the model and the body."""
    lora = context.config.lora
    if not (lora and lora.allow_runtime_updates):
        raise NotFound(
            f"The route {request.scope['path'][:200]} is off.",
            "Start the server with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.",
        )
    await context.engine.get_input_processor()
    async with context.bodies.read(request) as data:
        return await context.engine.run_in_thread(lambda: convert(parse_fields(data), body_type))


ENDPOINTS = {
    "/v1/load_lora_adapter": Endpoint(
        load_adapter, "Load a LoRA adapter", [[LoadLoraAdapterRequest]], media_types=["text/plain"]
    ),
    "/v1/unload_lora_adapter": Endpoint(
        unload_adapter,
        "Unload a LoRA adapter",
        [[UnloadLoraAdapterRequest]],
        media_types=["text/plain"],
    ),
}
