"""POST /tokenize and /detokenize, and GET /tokenizer_info."""

from collections.abc import Callable
from functools import cache

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from stoker.api.body import convert
from stoker.api.chat_prompt import Conversation
from stoker.api.pictures import after_images
from stoker.api.service import Service
from stoker.api.wire import Json, json_response
from stoker.engine import checks
from stoker.engine.admission import MAX_REQUEST_TOKENS, MAX_TEXT_CHARACTERS, Admission
from stoker.engine.request import ClientInput, Options
from stoker.errors import NotFound, RequestError
from stoker.media.prompt import Illustrator
from stoker.text.template import Message
from stoker.text.tokenizer import Tokenizer


class TokenizeBody(Conversation, kw_only=True):
    model: str = ""
    prompt: str | None = None
    messages: list[Message] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(ClientInput, kw_only=True):
    model: str = ""
    tokens: list[int]


def tokenize(service: Service, admission: Admission, fields: Json, headers: Headers) -> ASGIApp:
    body = convert(fields, TokenizeBody)
    service.check_model(body.model)
    field = "messages" if body.prompt is None else "prompt"
    tokenizer = admission.tokenizer(field)
    if body.prompt is None and not body.messages:
        raise RequestError("Send a prompt, or some messages.", param="prompt")
    special = field == "prompt" if body.add_special_tokens is None else body.add_special_tokens

    def answer(ids: list[int]) -> Json:
        return {
            "count": len(ids),
            "max_model_len": admission.facts.max_len,
            "tokens": ids,
            "token_strs": list(map(cache(tokenizer.name), ids)) if body.return_token_strs else None,
        }

    if body.prompt is None:
        return of_conversation(service, admission, body, answer, special)
    checks.at_most(field, body.prompt, MAX_TEXT_CHARACTERS, "characters")
    return json_response(answer(_encode(tokenizer, field, body.prompt, special)))


def _encode(tokenizer: Tokenizer, field: str, text: str, special: bool) -> list[int]:
    ids: list[int] = []
    for part in tokenizer.encode_in_parts(text, special=special):
        ids += part
        checks.at_most(field, ids, MAX_REQUEST_TOKENS, "tokens or more")
    return ids


def of_conversation(
    service: Service,
    admission: Admission,
    conversation: Conversation,
    answer: Callable[[list[int]], Json],
    special: bool = False,
) -> ASGIApp:
    """A reply made from the tokens that the model would be given."""
    tokenizer = admission.tokenizer("messages")

    def finish(illustrator: Illustrator | None) -> Response:
        text = service.prompter.render(conversation)
        checks.at_most("messages", text, MAX_TEXT_CHARACTERS, "characters")
        illustrated = illustrator(text) if illustrator else None
        ids = _encode(tokenizer, "messages", illustrated.text if illustrated else text, special)
        return json_response(answer(illustrated.place(ids)[0] if illustrated else ids))

    # A count is wanted most when it is more than the context.
    options = Options(truncate_prompt_tokens=-1)
    return after_images(service, admission, conversation, options, finish)


def detokenize(service: Service, admission: Admission, fields: Json, headers: Headers) -> Response:
    body = convert(fields, DetokenizeBody)
    service.check_model(body.model)
    tokenizer = admission.tokenizer("tokens")
    checks.at_most("tokens", body.tokens, MAX_TEXT_CHARACTERS)
    checks.token_ids("tokens", body.tokens, max(tokenizer.size, admission.facts.output_ids))
    checks.reply_text("tokens", tokenizer.decoded_size(body.tokens))
    return json_response({"prompt": tokenizer.decode(body.tokens)})


async def tokenizer_info(service: Service, request: Request) -> Response:
    """tokenizer_config.json, with the chat template that is in use and without paths."""
    if not service.config.http.tokenizer_info:
        raise NotFound(
            "The route /tokenizer_info is off.",
            "The server's operator can turn it on with --enable-tokenizer-info-endpoint.",
        )
    tokenizer = checks.has_tokenizer("/tokenizer_info", service.engine.tokenizer)
    info = {
        key: _with_tokens_as_text(value)
        for key, value in tokenizer.settings.items()
        if not key.endswith(("_file", "_path"))
    }
    info["tokenizer_class"] = info.get("tokenizer_class") or "PreTrainedTokenizerFast"
    if template := service.prompter.template:
        info["chat_template"] = template.source
    return json_response(info)


def _with_tokens_as_text(value: object) -> object:
    """The files may give a token as an object, with its text under `content`."""
    if isinstance(value, list):
        return [_with_tokens_as_text(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "content" in value:
        return value["content"]
    return {key: _with_tokens_as_text(item) for key, item in value.items()}
