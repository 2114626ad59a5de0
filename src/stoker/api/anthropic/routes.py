"""POST /v1/messages and /v1/messages/count_tokens."""

from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp

from stoker.api import tokens
from stoker.api.anthropic.reply import MessageReply
from stoker.api.anthropic.request import read_request
from stoker.api.anthropic.unsupported import check_edits, check_fields
from stoker.api.body import convert
from stoker.api.fields import OneChoice
from stoker.api.nodes import Node
from stoker.api.pictures import after_images
from stoker.api.service import Service
from stoker.api.turn import Turn
from stoker.api.wire import Json
from stoker.engine import checks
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


def admit(service: Service, admission: Admission, data: Json, headers: Headers) -> ASGIApp:
    fields = Node(data, "")
    body = convert(fields.value, Body)
    service.check_model(body.model)
    body.check(headers)
    check_fields(fields)
    # It must be sent, so agents send a large one without knowing the model.
    body.max_tokens = min(fields.need("max_tokens", int), admission.facts.max_len)
    body.stop = body.stop_sequences or body.stop
    thinking = fields.child("thinking")
    if (budget := thinking.get("budget_tokens", int)) is not None:
        checks.within("thinking.budget_tokens", budget, 0, checks.INT64[1])
        body.thinking_token_budget = budget
    omitted = thinking.get("display", str) == "omitted"
    conversation, toolbox = read_request(fields, sees=service.images is not None)

    def finish(illustrator: Illustrator | None) -> MessageReply:
        # With max_tokens 0 a request only fills the prefix cache.
        turn = Turn(service, admission, conversation, body, illustrator, may_only_score=True)
        tool_uses = sum(len(message.get("tool_calls", ())) for message in conversation.messages)
        check_edits(fields, len(turn.job.prompts[0]), tool_uses)
        name = headers.get("x-request-id")
        return MessageReply(service, turn, toolbox, name, body.stream, omit_thinking=omitted)

    return after_images(service, admission, conversation, body, finish)


def count_tokens(service: Service, admission: Admission, data: Json, headers: Headers) -> ASGIApp:
    fields = Node(data, "")
    service.check_model(fields.get("model", str) or "")
    fields.value.pop("compaction", None)  # A count is of the messages as they were sent.
    check_fields(fields)
    conversation = read_request(fields, sees=service.images is not None).conversation
    return tokens.of_conversation(
        service, admission, conversation, lambda ids: {"input_tokens": len(ids)}
    )
