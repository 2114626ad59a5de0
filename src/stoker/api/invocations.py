"""POST /invocations, the one route that SageMaker calls."""

from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from stoker.api import chat, completions
from stoker.api.service import Service
from stoker.engine.admission import Admission
from stoker.errors import MalformedRequest


def admit(service: Service, admission: Admission, fields: Any, headers: Headers) -> ASGIApp:
    if "messages" in fields:
        return chat.admit(service, admission, fields, headers)
    if "prompt" in fields:
        return completions.admit(service, admission, fields, headers)
    raise MalformedRequest(
        "The body has neither messages nor prompt.",
        "Send that of /v1/chat/completions or of /v1/completions.",
        param="messages",
    )
