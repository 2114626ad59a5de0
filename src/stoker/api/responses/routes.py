"""/v1/responses, and the routes of a stored response."""

from typing import Any, Literal

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from stoker.api import tokens
from stoker.api.body import convert
from stoker.api.fields import OneChoice, formats, refuse
from stoker.api.nodes import Node
from stoker.api.pictures import after_images
from stoker.api.responses.listing import list_inputs
from stoker.api.responses.recall import Recall
from stoker.api.responses.reply import ResponseReply
from stoker.api.responses.request import Asked, read_request
from stoker.api.responses.truncation import truncate
from stoker.api.responses.unsupported import check_compaction, check_fields
from stoker.api.service import Service
from stoker.api.turn import Turn
from stoker.api.wire import Json, json_response
from stoker.engine.admission import Admission
from stoker.engine.request import Constraint, Options
from stoker.errors import RequestError
from stoker.media.prompt import Illustrator

# What a response repeats of its request, with the defaults.
_REPEATED: Json = {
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
# Lets in images that together exceed the context, since the oldest will be dropped.
_TRUNCATED = Options(truncate_prompt_tokens=-1)


class Body(OneChoice, kw_only=True):
    """The fields that are not part of the conversation."""

    max_output_tokens: int | None = None
    include: list[str] = []
    top_logprobs: int = 0
    store: bool = True
    text: dict[str, Any] = {}
    truncation: Literal["auto", "disabled"] = "disabled"

    def _constraints(self) -> list[Constraint]:
        given = Node(self.text, "text").child("format")
        if given.kind() == "json_schema":
            return [
                Constraint("json", given.need("schema", dict), given.where),
                *super()._constraints(),
            ]
        return formats(given.value, given.where) + super()._constraints()


def admit(service: Service, admission: Admission, data: Json, headers: Headers) -> ASGIApp:
    fields, asked = _read(service, Recall(service.responses, admission.facts.max_len), data)
    body = convert(fields.value, Body)
    body.check(headers)
    body.max_tokens = body.max_tokens if body.max_output_tokens is None else body.max_output_tokens
    body.text = {"format": asked.text_format}
    settings = {name: fields.value.get(name, default) for name, default in _REPEATED.items()}
    settings |= {"tools": asked.tools, "temperature": body.temperature, "top_p": body.top_p}

    def finish(illustrator: Illustrator | None) -> ResponseReply:
        conversation = asked.conversation
        if body.truncation == "auto":
            conversation, illustrator, _ = truncate(
                service, admission, conversation, illustrator, body.max_tokens
            )
        turn = Turn(
            service,
            admission,
            conversation,
            body,
            illustrator,
            logprobs=body.top_logprobs if "message.output_text.logprobs" in body.include else None,
            logprobs_field="top_logprobs",
            prompt_field="input",
            max_tokens_field="max_output_tokens",
        )
        check_compaction(fields, len(turn.job.prompts[0]))
        inputs = asked.inputs if body.store and service.responses.enabled else None
        return ResponseReply(service, turn, asked.toolbox, settings, inputs, body.stream)

    options = _TRUNCATED if body.truncation == "auto" else body
    return after_images(service, admission, asked.conversation, options, finish)


def count_tokens(service: Service, admission: Admission, data: Json, headers: Headers) -> ASGIApp:
    recall = Recall(service.responses, admission.facts.max_len, counting=True)
    fields, asked = _read(service, recall, data)

    def answer(count: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": count}

    def finish(illustrator: Illustrator | None) -> Response:
        max_tokens = fields.get("max_output_tokens", int)
        kept = truncate(service, admission, asked.conversation, illustrator, max_tokens)
        return json_response(answer(kept.tokens))

    if fields.get("truncation", str) == "auto":
        return after_images(service, admission, asked.conversation, _TRUNCATED, finish)
    return tokens.of_conversation(
        service, admission, asked.conversation, lambda ids: answer(len(ids))
    )


def _read(service: Service, recall: Recall, data: Json) -> tuple[Node, Asked]:
    fields = Node(data, "")
    service.check_model(fields.get("model", str) or "")
    check_fields(fields)
    return fields, read_request(fields, recall, sees=service.images is not None)


async def retrieve(service: Service, request: Request) -> Response:
    if request.query_params.get("stream") == "true":
        refuse("stream", "A stored response is sent whole.")
    response = service.responses.response(_name(request), "response_id")
    return Response(response, media_type="application/json")


async def input_items(service: Service, request: Request) -> Response:
    name, query = _name(request), dict(request.query_params)
    return await service.engine.off_loop(
        lambda: json_response(list_inputs(service.responses, name, query))
    )


async def delete(service: Service, request: Request) -> Response:
    service.responses.delete(name := _name(request), "response_id")
    return json_response({"id": name, "object": "response", "deleted": True})


async def cancel(service: Service, request: Request) -> Response:
    service.responses.check(_name(request), "response_id")
    raise RequestError(
        "The response has finished.", "To cancel one that has not, close its connection."
    )


def _name(request: Request) -> str:
    return str(request.scope["path"].split("/")[3])
