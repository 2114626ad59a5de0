"""POST /v1/messages and /v1/messages/count_tokens."""

from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from stoker.api import tokens
from stoker.api.anthropic.reply import MessageReply
from stoker.api.anthropic.request import read_conversation
from stoker.api.body import convert, parse
from stoker.api.fields import OneChoice
from stoker.api.nodes import Node
from stoker.api.pictures import after_images
from stoker.api.service import Service
from stoker.api.turn import Turn
from stoker.engine.admission import Admission
from stoker.engine.request import Constraint
from stoker.media.prompt import Illustrator


class Body(OneChoice, kw_only=True):
    """The fields that are not part of the conversation."""

    stop_sequences: list[str] = []
    output_config: dict[str, Any] = {}
    output_format: dict[str, Any] = {}  # The old place of output_config.format.

    def _constraints(self) -> list[Constraint]:
        new = Node(self.output_config, "output_config").child("format")
        given = [each for each in (new, Node(self.output_format, "output_format")) if each.value]
        for each in given:
            if each.kind() != "json_schema":
                each.unsupported()
        schemas = [Constraint("json", each.need("schema", dict), each.where) for each in given]
        return schemas + super()._constraints()


def admit(service: Service, admission: Admission, data: bytes, headers: Headers) -> ASGIApp:
    fields = Node(parse(data, dict[str, Any]), "")
    body = convert(fields.value, Body)
    service.check_model(body.model)
    body.check(headers)
    # It must be sent, so agents send a large one without knowing the model.
    body.max_tokens = min(fields.need("max_tokens", int), admission.facts.max_len)
    body.stop = body.stop_sequences or body.stop
    budget = fields.child("thinking").get("budget_tokens", int)
    if budget is not None and service.config.chat.reasoning_format:
        body.thinking_token_budget = budget
    conversation = read_conversation(fields, sees=service.images is not None)

    def finish(illustrator: Illustrator | None) -> MessageReply:
        turn = Turn(service, admission, conversation, body, illustrator)
        return MessageReply(service, turn, headers.get("x-request-id"), body.stream)

    return after_images(service, admission, conversation, body, finish)


def count_tokens(service: Service, admission: Admission, data: bytes, headers: Headers) -> ASGIApp:
    fields = Node(parse(data, dict[str, Any]), "")
    service.check_model(fields.get("model", str) or "")
    conversation = read_conversation(fields, sees=service.images is not None)
    return tokens.of_conversation(
        service, admission, conversation, lambda ids: {"input_tokens": len(ids)}
    )
