"""POST /tokenize and /detokenize, and GET /tokenizer_info."""

from collections.abc import Callable
from functools import cache

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from stoker import checks
from stoker.api.context import ServingContext
from stoker.api.images import respond_after_images
from stoker.api.wire import Json, json_response
from stoker.engine.chat.renderer import Conversation
from stoker.engine.client_input import ClientInput, convert
from stoker.engine.input_processor import MAX_REQUEST_TOKENS, MAX_TEXT_CHARACTERS, InputProcessor
from stoker.engine.request import SamplingFields
from stoker.errors import NotFound, RequestError
from stoker.multimodal.inputs import ImageInserter
from stoker.text.template import Message
from stoker.text.tokenizer import Tokenizer


class TokenizeRequest(Conversation, kw_only=True):
    """A request for the token ids of a `prompt`, or of `messages` after the chat template."""

    model: str = ""
    prompt: str | None = None
    messages: list[Message] = []
    add_special_tokens: bool | None = None  # By default, true for a prompt and false for messages.
    return_token_strs: bool = False


class DetokenizeRequest(ClientInput, kw_only=True):
    """A request for the text of some token ids."""

    model: str = ""
    tokens: list[int]


def tokenize(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> ASGIApp:
    body = convert(fields, TokenizeRequest)
    context.check_model(body.model)
    field = "messages" if body.prompt is None else "prompt"
    tokenizer = input_processor.require_tokenizer(field)
    if body.prompt is None and not body.messages:
        raise RequestError("Send a prompt, or some messages.", param="prompt")
    add_special = body.add_special_tokens
    if add_special is None:
        add_special = body.prompt is not None

    def build_reply(ids: list[int]) -> Json:
        return {
            "count": len(ids),
            "max_model_len": input_processor.model_info.max_model_len,
            "tokens": ids,
            "token_strs": list(map(cache(tokenizer.id_to_token), ids))
            if body.return_token_strs
            else None,
        }

    if body.prompt is None:
        return tokenize_conversation(context, input_processor, body, build_reply, add_special)
    checks.require_at_most(field, body.prompt, MAX_TEXT_CHARACTERS, "characters")
    return json_response(build_reply(_encode(tokenizer, field, body.prompt, add_special)))


def _encode(tokenizer: Tokenizer, field: str, text: str, add_special_tokens: bool) -> list[int]:
    """Tokenize a text, and stop with an error as soon as it has too many tokens."""
    ids: list[int] = []
    for part in tokenizer.encode_in_parts(text, special=add_special_tokens):
        ids += part
        checks.require_at_most(field, ids, MAX_REQUEST_TOKENS, "tokens or more")
    return ids


def tokenize_conversation(
    context: ServingContext,
    input_processor: InputProcessor,
    conversation: Conversation,
    build_reply: Callable[[list[int]], Json],
    add_special_tokens: bool = False,
) -> ASGIApp:
    """A response with what `build_reply` makes of the token ids that the model would be given."""
    tokenizer = input_processor.require_tokenizer("messages")

    def make_response(insert_images: ImageInserter | None) -> Response:
        text = context.renderer.render(conversation)
        checks.require_at_most("messages", text, MAX_TEXT_CHARACTERS, "characters")
        if insert_images is None:
            ids = _encode(tokenizer, "messages", text, add_special_tokens)
        else:
            mm_prompt = insert_images(text)
            text_ids = _encode(tokenizer, "messages", mm_prompt.text, add_special_tokens)
            ids, _ = mm_prompt.expand_placeholders(text_ids)
        return json_response(build_reply(ids))

    # Asking for truncation lets in images that overflow the context, when a count matters most.
    fields = SamplingFields(truncate_prompt_tokens=-1)
    return respond_after_images(context, input_processor, conversation, fields, make_response)


def detokenize(
    context: ServingContext, input_processor: InputProcessor, fields: Json, headers: Headers
) -> Response:
    body = convert(fields, DetokenizeRequest)
    context.check_model(body.model)
    tokenizer = input_processor.require_tokenizer("tokens")
    checks.require_at_most("tokens", body.tokens, MAX_TEXT_CHARACTERS)
    checks.require_token_ids(
        "tokens",
        body.tokens,
        max(tokenizer.vocab_size, input_processor.model_info.output_vocab_size),
    )
    checks.require_reply_size("tokens", tokenizer.decoded_size(body.tokens))
    return json_response({"prompt": tokenizer.decode(body.tokens)})


async def tokenizer_info(context: ServingContext, request: Request) -> Response:
    """Reply with tokenizer_config.json, with the chat template that is in use and without paths."""
    if not context.config.http.enable_tokenizer_info_endpoint:
        raise NotFound(
            "The route /tokenizer_info is off.",
            "The server's operator can turn it on with --enable-tokenizer-info-endpoint.",
        )
    tokenizer = checks.require_tokenizer("/tokenizer_info", context.engine.tokenizer)
    info = {
        key: _with_tokens_as_text(value)
        for key, value in tokenizer.tokenizer_config.items()
        if not key.endswith(("_file", "_path"))
    }
    info["tokenizer_class"] = info.get("tokenizer_class") or "PreTrainedTokenizerFast"
    if template := context.renderer.template:
        info["chat_template"] = template.source
    return json_response(info)


def _with_tokens_as_text(value: object) -> object:
    """A copy in which each token that is given as an object is replaced by its `content`."""
    if isinstance(value, list):
        return [_with_tokens_as_text(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "content" in value:
        return value["content"]
    return {key: _with_tokens_as_text(item) for key, item in value.items()}
