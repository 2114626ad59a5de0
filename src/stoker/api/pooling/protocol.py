"""The bodies of the pooling routes."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta
from starlette.datastructures import Headers

from stoker.api.openai.fields import raise_unsupported
from stoker.api.pooling.encoding import EmbedDtype, Endianness
from stoker.config import PoolingTask
from stoker.engine.chat.renderer import Conversation
from stoker.engine.client_input import ClientInput, convert
from stoker.engine.pooling.prompts import check_repeated
from stoker.engine.pooling.request import PoolingFields, PoolingInput, ScoreFields
from stoker.errors import MalformedRequest
from stoker.text.template import Message


class InputsRequest(PoolingFields, kw_only=True):
    """A request with an `input`: a text, token ids or a conversation, or a list of those."""

    model: str = ""
    request_id: Annotated[str, Meta(max_length=256)] = ""
    input: Any = None
    messages: Any = None  # In place of `input`: one conversation, or a list of them.
    add_special_tokens: bool | None = None  # By default, true for a text and false for messages.
    add_generation_prompt: bool = False
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def input_field(self) -> str:
        return "input" if self.messages is None else "messages"

    def parse_inputs(self) -> Sequence[PoolingInput]:
        if self.messages is not None:
            if self.input is not None:
                raise MalformedRequest("Send input or messages, and not both.", param="messages")
            return self._parse_conversations(self.messages)
        value = self.input
        if value is None:
            raise MalformedRequest("input is missing.", param="input")
        if isinstance(value, str):
            return [value]
        first = _first_item(value)
        if isinstance(first, int):
            return [convert(value, list[int], "input", strict=True)]
        if isinstance(first, dict) or isinstance(_first_item(first), dict):
            return self._parse_conversations(value)
        return convert(value, list[str | list[int]], "input", strict=True)

    def _parse_conversations(self, value: object) -> list[Conversation]:
        if isinstance(_first_item(value), dict):
            conversations = [convert(value, list[Message], self.input_field)]
        else:
            conversations = convert(value, list[list[Message]], self.input_field)
        shared = (self.chat_template, self.chat_template_kwargs)
        check_repeated(self.input_field, len(conversations), *shared)
        return [
            Conversation(
                messages=messages,
                add_generation_prompt=self.add_generation_prompt,
                continue_final_message=self.continue_final_message,
                chat_template=self.chat_template,
                chat_template_kwargs=self.chat_template_kwargs,
            )
            for messages in conversations
        ]


class EmbeddingRequest(InputsRequest, kw_only=True):
    """A request for vectors. `embed_dtype` and `endianness` apply to every format but `float`."""

    encoding_format: Literal["float", "base64", "bytes", "bytes_only"] = "float"
    embed_dtype: EmbedDtype = "float32"
    endianness: Endianness = "native"


class PoolingTaskRequest(EmbeddingRequest, kw_only=True):
    """A request for the output of any of the model's tasks."""

    task: PoolingTask | None = None  # By default, the one that the model was trained for.


class TextDocument(ClientInput):
    """A text as an object, as Cohere's first API and Jina's take it."""

    text: str


Texts = str | list[str | TextDocument]


class PairsRequest(ScoreFields, kw_only=True):
    """The fields that scoring and reranking share."""

    model: str = ""
    request_id: Annotated[str, Meta(max_length=256)] = ""


class ScoringRequest(PairsRequest, kw_only=True):
    """A request to score `documents` against one query, or each against its own."""

    queries: Texts | None = None
    documents: Texts | None = None
    # vLLM's other names for those two.
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None

    def find_fields(self) -> tuple[str, str]:
        """The names under which the queries and the documents were sent."""
        for names in (
            ("queries", "documents"),
            ("queries", "items"),
            ("text_1", "text_2"),
            ("data_1", "data_2"),
        ):
            if all(getattr(self, name) is not None for name in names):
                return names
        raise MalformedRequest(
            "The body has no pair of fields to score.",
            "Send queries and documents, or text_1 and text_2.",
            param="queries",
        )


class RerankRequest(PairsRequest, kw_only=True):
    """A request to sort `documents` by their relevance to `query`."""

    query: str
    documents: Texts
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0: all of them.
    return_documents: bool = True


def list_texts(texts: Texts) -> list[str]:
    if isinstance(texts, str):
        return [texts]
    return [each if isinstance(each, str) else each.text for each in texts]


def check_common_fields(body: PoolingFields, fields: dict[str, Any], headers: Headers) -> None:
    """Refuse the fields that it would be wrong to ignore, and fold in the priority header."""
    if "normalize" in fields:
        raise_unsupported("normalize", "Send use_activation.")
    if fields.get("padding", "do_not_pad") != "do_not_pad":
        raise_unsupported("padding", "Inputs are never padded: leave it out.")
    if priority := headers.get("x-vllm-priority"):
        body.priority = convert(priority, int, "X-Vllm-Priority")


def _first_item(value: object) -> object:
    return value[0] if isinstance(value, list) and value else None
