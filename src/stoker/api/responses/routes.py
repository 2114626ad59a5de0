"""The handlers of POST /v1/responses, of its token count, and of earlier responses."""

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from stoker.api.context import ServingContext
from stoker.api.images import respond_after_images
from stoker.api.nested import parse_nested
from stoker.api.openai import tokens
from stoker.api.responses.background_writer import BackgroundWriter, run_detached
from stoker.api.responses.listing import list_input_items
from stoker.api.responses.protocol import (
    CreateResponseInput,
    ResponsesInput,
    ResponsesRequest,
    RetrieveQuery,
)
from stoker.api.responses.request import parse_input, translate_request
from stoker.api.responses.resume import stream_events
from stoker.api.responses.stored_items import StoredItemReader
from stoker.api.responses.truncation import truncate
from stoker.api.responses.unsupported import check_compaction, check_fields
from stoker.api.responses.writer import ResponsesWriter
from stoker.api.wire import Json, json_response, while_connected
from stoker.engine.chat.turn import ChatTurn
from stoker.engine.client_input import convert
from stoker.engine.input_processor import InputProcessor
from stoker.engine.request import SamplingFields
from stoker.errors import RequestError
from stoker.multimodal.inputs import ImageInserter

# The request fields that a response repeats, with their defaults.
_ECHOED_DEFAULTS: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "top_logprobs": 0,
    "truncation": "disabled",
    "user": None,
}
# Accepts images that together exceed the context, since truncation will drop the oldest.
_WITH_TRUNCATION = SamplingFields(truncate_prompt_tokens=-1)


def create_response(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> ASGIApp:
    adapter = context.check_model(parse_nested(fields.get("model", ""), str, "model"))
    request = parse_input(fields, CreateResponseInput)
    check_fields(request)
    _check_previous_has_ended(context, request)
    stored = StoredItemReader(context.responses, input_processor.model_info.max_model_len)
    translated = translate_request(
        request, stored, context.images is not None, context.multimodal.text_only_reason
    )
    body = convert(fields, ResponsesRequest)
    wants_stream = body.stream
    if body.background:
        _check_can_run_in_background(context, body)
        body.stream = True  # Its events are kept, whether or not this reply has them.
    body.validate(headers)
    if body.max_output_tokens is not None:
        body.max_tokens = body.max_output_tokens
    body.text = {"format": translated.text_format}
    echoed = {name: fields.get(name, default) for name, default in _ECHOED_DEFAULTS.items()}
    echoed["tools"] = translated.echoed_tools
    echoed |= {"background": body.background, "temperature": body.temperature, "top_p": body.top_p}
    sampling = body.to_sampling_fields()

    def make_writer(insert_images: ImageInserter | None) -> ResponsesWriter:
        conversation = translated.conversation
        if body.truncation == "auto":
            conversation, insert_images, _ = truncate(
                context, input_processor, conversation, insert_images, body.max_tokens
            )
        turn = ChatTurn(
            context,
            input_processor,
            conversation,
            sampling,
            insert_images,
            body.get_constraint(),
            adapter=adapter,
            logprobs=body.top_logprobs if "message.output_text.logprobs" in body.include else None,
            logprobs_field="top_logprobs",
            prompt_field="input",
            max_tokens_field="max_output_tokens",
        )
        check_compaction(request, len(turn.request.prompts[0]))
        input_lines = (
            translated.input_lines if body.store and context.responses.is_enabled else None
        )
        reports_progress = bool(body.stream_options and body.stream_options.continuous_usage_stats)
        return (BackgroundWriter if body.background else ResponsesWriter)(
            context, turn, translated.tool_map, echoed, input_lines, body.stream, reports_progress
        )

    options = _WITH_TRUNCATION if body.truncation == "auto" else sampling
    generate = respond_after_images(
        context, input_processor, translated.conversation, options, make_writer
    )
    return run_detached(context, generate, wants_stream) if body.background else generate


def count_tokens(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> ASGIApp:
    context.check_model(parse_nested(fields.get("model", ""), str, "model"))
    request = parse_input(fields, ResponsesInput)
    check_fields(request)
    _check_previous_has_ended(context, request)
    stored = StoredItemReader(
        context.responses, input_processor.model_info.max_model_len, counting=True
    )
    translated = translate_request(
        request, stored, context.images is not None, context.multimodal.text_only_reason
    )
    conversation = translated.conversation

    def format_count(count: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": count}

    def count_truncated(insert_images: ImageInserter | None) -> Response:
        field = "max_output_tokens"
        max_tokens: int | None = parse_nested(fields.get(field), int | None, field)
        kept = truncate(context, input_processor, conversation, insert_images, max_tokens)
        return json_response(format_count(kept.tokens))

    if request.truncation == "auto":
        return respond_after_images(
            context, input_processor, conversation, _WITH_TRUNCATION, count_truncated
        )
    return tokens.tokenize_conversation(
        context, input_processor, conversation, lambda ids: format_count(len(ids))
    )


async def get_response(context: ServingContext, request: Request) -> ASGIApp:
    response_id = request.path_params["response_id"]
    query = convert(dict(request.query_params), RetrieveQuery)
    if query.stream:
        reply = stream_events(context, response_id, query.starting_after + 1)
        return lambda scope, receive, send: while_connected(reply(scope, receive, send), receive)
    return Response(context.background.read_response(response_id), media_type="application/json")


async def get_input_items(context: ServingContext, request: Request) -> Response:
    response_id = request.path_params["response_id"]
    query = dict(request.query_params)

    def list_items() -> Response:
        lines = context.background.read_inputs(response_id)
        return json_response(list_input_items(lines, response_id, query))

    return await context.engine.run_in_thread(list_items)


async def delete_response(context: ServingContext, request: Request) -> Response:
    response_id = request.path_params["response_id"]
    context.background.delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def cancel_response(context: ServingContext, request: Request) -> Response:
    response = await context.background.cancel(request.path_params["response_id"])
    return Response(response, media_type="application/json")


def _check_previous_has_ended(context: ServingContext, request: ResponsesInput) -> None:
    if context.background.find(request.previous_response_id):
        request.refuse(
            "names a response that is still running",
            "previous_response_id",
            "Wait for it to end, or cancel it.",
        )


def _check_can_run_in_background(context: ServingContext, body: ResponsesRequest) -> None:
    if not body.store:
        raise RequestError("background needs store to be true.", param="background")
    if not context.responses.is_enabled:
        raise RequestError(
            "background needs stored responses, and VLLM_ENABLE_RESPONSES_API_STORE is 0.",
            "Stream the response without background.",
            param="background",
        )
