"""POST /invocations, the one route that SageMaker calls."""

from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from stoker.api import chat, completions
from stoker.api.body import parse
from stoker.api.service import Service
from stoker.engine.admission import Admission
from stoker.errors import MalformedRequest


def admit(service: Service, admission: Admission, data: bytes, headers: Headers) -> ASGIApp:
    names = set(parse(data, dict[str, Any]))
    if "messages" in names:
        return chat.admit(service, admission, data, headers)
    if "prompt" in names:
        return completions.admit(service, admission, data, headers)
    raise MalformedRequest(
        "The body has neither messages nor prompt.",
        "Send that of /v1/chat/completions or of /v1/completions.",
        param="messages",
    )
