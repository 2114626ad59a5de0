"""POST /invocations, the one route that SageMaker calls."""

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from stoker.api import chat, completions
from stoker.api.service import Service
from stoker.api.wire import Json
from stoker.engine.admission import Admission
from stoker.errors import MalformedRequest


def invoke(context: Service, input_processor: Admission, fields: Json, headers: Headers) -> ASGIApp:
    """Serve the body as a chat completion or as a completion, by the fields that it has."""
    if "messages" in fields:
        return chat.admit(context, input_processor, fields, headers)
    if "prompt" in fields:
        return completions.admit(context, input_processor, fields, headers)
    raise MalformedRequest(
        "The body has neither messages nor prompt.",
        "Send that of /v1/chat/completions or of /v1/completions.",
        param="messages",
    )
