"""The handlers of POST /v1/responses, of its token count, and of stored responses."""

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from stoker.api.context import ServingContext
from stoker.api.images import respond_after_images
from stoker.api.nested import parse_nested
from stoker.api.openai import tokens
from stoker.api.openai.fields import raise_unsupported
from stoker.api.responses.listing import list_input_items
from stoker.api.responses.protocol import CreateResponseInput, ResponsesInput, ResponsesRequest
from stoker.api.responses.request import parse_input, translate_request
from stoker.api.responses.stored_items import StoredItemReader
from stoker.api.responses.truncation import truncate
from stoker.api.responses.unsupported import check_compaction, check_fields
from stoker.api.responses.writer import ResponsesWriter
from stoker.api.wire import Json, json_response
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
    context.check_model(parse_nested(fields.get("model", ""), str, "model"))
    request = parse_input(fields, CreateResponseInput)
    check_fields(request)
    stored = StoredItemReader(context.responses, input_processor.model_info.max_model_len)
    translated = translate_request(
        request, stored, context.images is not None, context.multimodal.text_only_reason
    )
    body = convert(fields, ResponsesRequest)
    body.validate(headers)
    if body.max_output_tokens is not None:
        body.max_tokens = body.max_output_tokens
    body.text = {"format": translated.text_format}
    echoed = {name: fields.get(name, default) for name, default in _ECHOED_DEFAULTS.items()}
    echoed["tools"] = translated.echoed_tools
    echoed |= {"temperature": body.temperature, "top_p": body.top_p}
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
            logprobs=body.top_logprobs if "message.output_text.logprobs" in body.include else None,
            logprobs_field="top_logprobs",
            prompt_field="input",
            max_tokens_field="max_output_tokens",
        )
        check_compaction(request, len(turn.request.prompts[0]))
        input_lines = (
            translated.input_lines if body.store and context.responses.is_enabled else None
        )
        return ResponsesWriter(context, turn, translated.tool_map, echoed, input_lines, body.stream)

    options = _WITH_TRUNCATION if body.truncation == "auto" else sampling
    return respond_after_images(
        context, input_processor, translated.conversation, options, make_writer
    )


def count_tokens(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> ASGIApp:
    context.check_model(parse_nested(fields.get("model", ""), str, "model"))
    request = parse_input(fields, ResponsesInput)
    check_fields(request)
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


async def get_response(context: ServingContext, request: Request) -> Response:
    if request.query_params.get("stream") == "true":
        raise_unsupported("stream", "A stored response is sent whole.")
    response = context.responses.read_response(request.path_params["response_id"], "response_id")
    return Response(response, media_type="application/json")


async def get_input_items(context: ServingContext, request: Request) -> Response:
    response_id = request.path_params["response_id"]
    query = dict(request.query_params)
    return await context.engine.run_in_thread(
        lambda: json_response(list_input_items(context.responses, response_id, query))
    )


async def delete_response(context: ServingContext, request: Request) -> Response:
    response_id = request.path_params["response_id"]
    context.responses.delete(response_id, "response_id")
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def cancel_response(context: ServingContext, request: Request) -> Response:
    """Always refuse, since a response is stored only once it has finished."""
    context.responses.check(request.path_params["response_id"], "response_id")
    raise RequestError(
        "The response has finished.", "To cancel one that has not, close its connection."
    )
