"""Seeded mixes of requests, with shared prefixes, for each kind of model."""

import random
from collections.abc import Callable

from chaos_run.client import Json
from chaos_run.exchanges import (
    RESPONSES,
    BackgroundResponse,
    Exchange,
    NewSchema,
    ReloadedAdapter,
    StoredConversation,
)
from tests.support import images, script

COMPLETIONS, CHAT, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/messages"
WORDS = ["the", "fire", "coal", "red", "and", "steam", "engine", "one", "train", "from", "world"]
SAMPLING: list[Json] = [
    {"temperature": 0},
    {"allowed_token_ids": [70, 71]},  # The output repeats itself, so there are draft tokens.
    {"top_k": 40, "top_p": 0.9},
    {"frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"min_tokens": 4, "bad_words": ["steam"]},
]
CHOICES: list[Json] = [
    {},
    {},
    {"n": 2, "temperature": 1},
    {"n": 3, "temperature": 0.5},
    {"stop": [".", " and the"]},
]
NO_MASKS = {"min_tokens": 0, "allowed_token_ids": None}  # A grammar might have no token left.
ADAPTER_NAMES = ("red", "green", "blue")
FUNCTION = {"name": "weather", "parameters": script.CITY}


class Writer:
    """Draws the parts of requests."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self._prefixes = ["", "", self.words(40), self.words(90)]

    def words(self, count: int) -> str:
        return "".join(f" {word}" for word in self.rng.choices(WORDS, k=count))

    def prompt(self) -> str:
        return self.rng.choice(self._prefixes) + self.words(self.rng.randint(2, 30))

    def messages(self) -> list[Json]:
        return [{"role": "user", "content": self.prompt()}]

    def fields(self, length_field: str = "max_tokens") -> Json:
        """The fields that every protocol for generation takes."""
        rng = self.rng
        common = {"seed": rng.randrange(1 << 30), "stream": rng.random() < 0.75}
        return common | {length_field: rng.randint(4, 48)} | rng.choice(SAMPLING)


# Logprobs are asked for wherever possible: they show a changed bit that leaves the tokens alone.


def completion(writer: Writer) -> Exchange:
    body = {"prompt": writer.prompt(), "logprobs": 1, "echo": writer.rng.random() < 0.1}
    return Exchange(COMPLETIONS, body | writer.fields() | writer.rng.choice(CHOICES))


def chat(writer: Writer) -> Exchange:
    body = {"messages": writer.messages(), "logprobs": True}
    return Exchange(CHAT, body | writer.fields() | writer.rng.choice(CHOICES))


def _response_body(writer: Writer) -> Json:
    body = {"input": writer.prompt(), "include": ["message.output_text.logprobs"], "store": False}
    return body | writer.fields("max_output_tokens")


def response(writer: Writer) -> Exchange:
    return Exchange(RESPONSES, _response_body(writer))


def stored_conversation(writer: Writer) -> Exchange:
    return StoredConversation(RESPONSES, _response_body(writer))


def background_response(writer: Writer) -> Exchange:
    return BackgroundResponse(RESPONSES, _response_body(writer))


def message(writer: Writer) -> Exchange:
    return Exchange(MESSAGES, {"messages": writer.messages()} | writer.fields())


def regex(writer: Writer) -> Exchange:
    body = chat(writer).body | {"structured_outputs": {"regex": "[a-z ]{30,60}"}} | NO_MASKS
    return Exchange(CHAT, body, has_grammar=True)


def json_schema(writer: Writer) -> Exchange:
    body = {"messages": writer.messages(), "logprobs": True} | writer.fields()
    body |= {"structured_outputs": {"json": script.CITY}, "max_tokens": 60} | NO_MASKS
    return NewSchema(CHAT, body, has_grammar=True)


def tool_call(writer: Writer) -> Exchange:
    """Reasoning and then a call, in any of the three protocols."""
    call = script.thinking(script.call("weather", city=writer.rng.choice(["Oslo", "Lima"])))
    chat_tool = {"type": "function", "function": FUNCTION}
    messages_tool = {"name": FUNCTION["name"], "input_schema": FUNCTION["parameters"]}
    conversation = {"messages": writer.messages(), "max_tokens": 120}
    route, body = writer.rng.choice(
        [
            (CHAT, conversation | {"tools": [chat_tool], "logprobs": True}),
            (MESSAGES, conversation | {"tools": [messages_tool]}),
            (RESPONSES, {"input": writer.prompt(), "tools": [{"type": "function"} | FUNCTION]}),
        ]
    )
    return Exchange(route, body | call | {"stream": writer.rng.random() < 0.75}, has_grammar=True)


def image_chat(writer: Writer) -> Exchange:
    rng = writer.rng
    image = images.noise(rng.randint(16, 64), rng.randint(16, 64), rng.randrange(1000))
    content = [images.text(writer.prompt()), images.part(image), images.text(writer.words(3))]
    return Exchange(CHAT, chat(writer).body | {"messages": [{"role": "user", "content": content}]})


def adapter_request(writer: Writer) -> Exchange:
    exchange = writer.rng.choice([completion, chat, response, background_response])(writer)
    exchange.body["model"] = writer.rng.choice(ADAPTER_NAMES)
    return exchange


def reloaded_adapter(writer: Writer) -> Exchange:
    body = completion(writer).body | {"model": writer.rng.choice(ADAPTER_NAMES)}
    return ReloadedAdapter(COMPLETIONS, body)


def embeddings(writer: Writer) -> Exchange:
    texts = [writer.prompt() for _ in range(writer.rng.randint(1, 12))]
    return Exchange("/v1/embeddings", {"input": texts, "encoding_format": "base64"})


def rerank(writer: Writer) -> Exchange:
    documents = [writer.prompt() for _ in range(writer.rng.randint(1, 8))]
    return Exchange("/rerank", {"query": writer.words(5), "documents": documents})


Mix = tuple[Callable[[Writer], Exchange], ...]

TEXT: Mix = (
    completion,
    chat,
    response,
    completion,
    chat,
    message,
    stored_conversation,
    background_response,
)
AGENT: Mix = (*TEXT, regex, tool_call, json_schema, tool_call)
ADAPTERS: Mix = (*[adapter_request] * 12, completion, chat, message, reloaded_adapter)
SPLIT: Mix = (completion, chat, response, completion, chat, message)
IMAGES: Mix = (image_chat, image_chat, chat)
POOLING: Mix = (embeddings, embeddings, rerank)


def make_exchanges(mix: Mix, count: int, rng: random.Random) -> list[Exchange]:
    writer = Writer(rng)
    return [mix[index % len(mix)](writer) for index in range(count)]
