"""The handlers of POST /v1/messages and /v1/messages/count_tokens."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from stoker.api import tokens
from stoker.api.anthropic.protocol import CreateMessageInput, MessagesInput, MessagesRequest
from stoker.api.anthropic.request import translate_request
from stoker.api.anthropic.unsupported import check_edits, check_fields
from stoker.api.anthropic.writer import MessageWriter
from stoker.api.nested import parse_nested
from stoker.api.pictures import after_images
from stoker.api.service import Service
from stoker.api.wire import Json
from stoker.engine import checks
from stoker.engine.admission import Admission
from stoker.engine.chat.turn import Turn
from stoker.engine.client_input import convert
from stoker.media.prompt import Illustrator


def create_message(
    context: Service, input_processor: Admission, fields: Json, headers: Headers
) -> ASGIApp:
    body = convert(fields, MessagesRequest)
    context.check_model(body.model)
    body.check(headers)
    request = parse_nested(fields, CreateMessageInput)
    check_fields(request)
    # max_tokens is required, so agents send a large one without knowing the model.
    body.max_tokens = min(request.max_tokens, input_processor.facts.max_len)
    body.stop = body.stop_sequences or body.stop
    if (budget := request.thinking.budget_tokens) is not None:
        checks.within("thinking.budget_tokens", budget, 0, checks.INT64[1])
        body.thinking_token_budget = budget
    omit_thinking = request.thinking.display == "omitted"
    conversation, tool_map = translate_request(request, supports_images=context.images is not None)

    sampling = body.to_sampling_fields()

    def make_writer(insert_images: Illustrator | None) -> MessageWriter:
        # With max_tokens 0, a request only fills the prefix cache.
        turn = Turn(
            context,
            input_processor,
            conversation,
            sampling,
            insert_images,
            body.constraint(),
            may_only_score=True,
        )
        tool_uses = sum(len(message.get("tool_calls", ())) for message in conversation.messages)
        check_edits(request, len(turn.job.prompts[0]), tool_uses)
        request_id = headers.get("x-request-id")
        return MessageWriter(
            context, turn, tool_map, request_id, body.stream, omit_thinking=omit_thinking
        )

    return after_images(context, input_processor, conversation, sampling, make_writer)


def count_tokens(
    context: Service, input_processor: Admission, fields: Json, headers: Headers
) -> ASGIApp:
    context.check_model(parse_nested(fields.get("model", ""), str, "model"))
    fields.pop("compaction", None)  # The count is of the messages as they were sent.
    request = parse_nested(fields, MessagesInput)
    check_fields(request)
    conversation, _ = translate_request(request, supports_images=context.images is not None)
    return tokens.of_conversation(
        context, input_processor, conversation, lambda ids: {"input_tokens": len(ids)}
    )
