"""The handlers of POST /v1/messages and /v1/messages/count_tokens."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from stoker import checks
from stoker.api.anthropic.protocol import CreateMessageInput, MessagesInput, MessagesRequest
from stoker.api.anthropic.request import translate_request
from stoker.api.anthropic.unsupported import check_edits, check_fields
from stoker.api.anthropic.writer import MessageWriter
from stoker.api.context import ServingContext
from stoker.api.images import respond_after_images
from stoker.api.nested import parse_nested
from stoker.api.openai import tokens
from stoker.api.wire import Json
from stoker.engine.chat.turn import ChatTurn
from stoker.engine.client_input import convert
from stoker.engine.input_processor import InputProcessor
from stoker.multimodal.inputs import ImageInserter


def create_message(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> ASGIApp:
    body = convert(fields, MessagesRequest)
    adapter = context.check_model(body.model)
    body.validate(headers)
    request = parse_nested(fields, CreateMessageInput)
    check_fields(request)
    # max_tokens is required, so agents send a large one without knowing the model.
    body.max_tokens = min(request.max_tokens, input_processor.model_info.max_model_len)
    body.stop = body.stop_sequences or body.stop
    if (budget := request.thinking.budget_tokens) is not None:
        checks.require_range("thinking.budget_tokens", budget, 0, checks.INT64_RANGE[1])
        body.thinking_token_budget = budget
    omit_thinking = request.thinking.display == "omitted"
    conversation, tool_map = translate_request(
        request, context.images is not None, context.multimodal.text_only_reason
    )

    sampling = body.to_sampling_fields()

    def make_writer(insert_images: ImageInserter | None) -> MessageWriter:
        # With max_tokens 0, a request only fills the prefix cache.
        turn = ChatTurn(
            context,
            input_processor,
            conversation,
            sampling,
            insert_images,
            body.get_constraint(),
            adapter=adapter,
            allow_zero_max_tokens=True,
        )
        tool_uses = sum(len(message.get("tool_calls", ())) for message in conversation.messages)
        check_edits(request, len(turn.request.prompts[0]), tool_uses)
        request_id = headers.get("x-request-id")
        return MessageWriter(
            context, turn, tool_map, request_id, body.stream, omit_thinking=omit_thinking
        )

    return respond_after_images(context, input_processor, conversation, sampling, make_writer)


def count_tokens(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> ASGIApp:
    context.check_model(parse_nested(fields.get("model", ""), str, "model"))
    fields.pop("compaction", None)  # The count is of the messages as they were sent.
    request = parse_nested(fields, MessagesInput)
    check_fields(request)
    conversation, _ = translate_request(
        request, context.images is not None, context.multimodal.text_only_reason
    )
    return tokens.tokenize_conversation(
        context, input_processor, conversation, lambda ids: {"input_tokens": len(ids)}
    )
