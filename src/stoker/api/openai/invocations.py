"""POST /invocations, the one route that SageMaker calls."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from stoker.api.context import ServingContext
from stoker.api.openai import chat, completions
from stoker.api.wire import Json
from stoker.engine.input_processor import InputProcessor
from stoker.errors import MalformedRequest


def invoke(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> ASGIApp:
    """Serve the body as a chat completion or as a completion, by the fields that it has."""
    if "messages" in fields:
        return chat.create_chat_completion(context, input_processor, fields, headers)
    if "prompt" in fields:
        return completions.create_completion(context, input_processor, fields, headers)
    raise MalformedRequest(
        "The body has neither messages nor prompt.",
        "Send that of /v1/chat/completions or of /v1/completions.",
        param="messages",
    )
