"""From a conversation in a request to the text of a prompt."""

import logging
from typing import Any, NamedTuple

from stoker.api.tools import Offer, read_offer
from stoker.config import ChatConfig
from stoker.engine.request import ClientInput, Thinking
from stoker.errors import RequestError, UsageError
from stoker.logs import printable
from stoker.text import reasoning
from stoker.text.calls.format import CallFormat
from stoker.text.conversation import ChatFormat
from stoker.text.conversation import Effort as Effort
from stoker.text.parts import plain_text
from stoker.text.template import ChatTemplate, Message, TemplateFailed
from stoker.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# A keyword argument may not stand in for the template, or for what the request says elsewhere.
_RESERVED = ("chat_template", "messages", "add_generation_prompt", "tokenize")
_DROPS_USER = "leaves out what the user says"


class Conversation(ClientInput, kw_only=True):
    """All that decides a prompt, in the shapes of chat completions. Other protocols translate."""

    messages: list[Message]
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    functions: list[dict[str, Any]] = []
    function_call: str | dict[str, Any] | None = None
    documents: list[dict[str, Any]] | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}

    def offer(self) -> Offer:
        if self.tools or not self.functions:
            return read_offer(self.tools, self.tool_choice, self.parallel_tool_calls)
        tools = [{"type": "function", "function": function} for function in self.functions]
        named = isinstance(self.function_call, dict)
        choice = {"function": self.function_call} if named else self.function_call
        return read_offer(tools, choice, False, ("functions", "function_call"))


class Prompt(NamedTuple):
    """A rendered conversation, and how the output that follows it is to be read."""

    text: str
    offer: Offer
    calls: type[CallFormat]
    thinking: Thinking | None  # None: the output cannot begin with reasoning.


class ChatPrompter:
    def __init__(
        self, config: ChatConfig, tokenizer: Tokenizer | None, template: ChatTemplate | None
    ) -> None:
        self._config, self._tokenizer, self.template = config, tokenizer, template
        self._format: ChatFormat | None = None
        self._tool_format: ChatFormat | None = None  # For requests with tools.
        if template:
            self._format = self._tool_format = self._formatted(template)
            if template.for_tools:
                self._tool_format = self._formatted(template.for_tools)
            if self._format.drops_user or self._tool_format.drops_user:
                if config.template:
                    raise UsageError(
                        f"--chat-template {_DROPS_USER}: it begins {template.source[:40]!r}.",
                        "Check that it is the Jinja file that you meant.",
                    )
                log.warning(
                    "The model's chat template %s. Pass one with --chat-template", _DROPS_USER
                )
            _log_choices(config, self._tool_format)

    def render(self, body: Conversation) -> str:
        return self.prompt(body).text

    def prompt(self, body: Conversation) -> Prompt:
        if not body.messages:
            raise RequestError("messages is empty.", param="messages")
        if body.continue_final_message and body.add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                param="continue_final_message",
            )
        opening, continuing = body.add_generation_prompt, body.continue_final_message
        offer = body.offer()
        shown = offer.shown if offer.tools or not self._config.exclude_unused_tools else []
        chat_format = self._format_for(body, with_tools=bool(shown))
        variables = self._variables(body, shown, chat_format)
        text = chat_format.render(
            body.messages,
            variables,
            add_generation_prompt=not continuing if opening is None else opening,
            continue_final=continuing,
            may_call=bool(offer.tools),
        )
        parser = self._config.reasoning_format
        markers = chat_format.markers or (reasoning.THINK if parser else None)
        if markers is None:
            return Prompt(text, offer, chat_format.calls, None)
        continued = plain_text(body.messages[-1].get("content")) if continuing else None
        # A template that opens the reasoning itself has the last word on whether there is any.
        assumed = (
            parser is not None
            and not chat_format.opens_reasoning
            and reasoning.always_reasons(parser, variables)
        )
        thinking = reasoning.thinking_after(markers, text, continued, assumed)
        return Prompt(text, offer, chat_format.calls, thinking)

    def _formatted(self, template: ChatTemplate) -> ChatFormat:
        return ChatFormat(template, self._config.content_format, self._config.tool_format)

    def _format_for(self, body: Conversation, with_tools: bool) -> ChatFormat:
        source = body.chat_template or body.chat_template_kwargs.get("chat_template")
        if source and not self._config.trust_request_template:
            raise RequestError(
                "This server does not run a chat_template sent in a request.",
                "Its operator can allow that with --trust-request-chat-template.",
                param="chat_template",
            )
        if source and self._tokenizer:
            try:
                template = ChatTemplate(str(source), self._tokenizer.variables)
            except TemplateFailed as error:
                raise RequestError(
                    f"chat_template is not valid Jinja: {error}.", param="chat_template"
                ) from None
            chat_format: ChatFormat | None = self._formatted(template)
        else:
            chat_format = self._tool_format if with_tools else self._format
        if chat_format is None:
            raise RequestError(
                "This model has no chat template, so it cannot take messages.",
                "Use /v1/completions, or start the server with --chat-template.",
                param="messages",
            )
        if chat_format.drops_user:
            raise RequestError(
                f"The chat template {_DROPS_USER}.",
                "Send another." if source else "Start the server with --chat-template.",
                param="chat_template" if source else "messages",
            )
        return chat_format

    def _variables(
        self, body: Conversation, tools: list[dict[str, Any]], chat_format: ChatFormat
    ) -> dict[str, Any]:
        variables = dict(self._config.template_kwargs)
        if body.reasoning_effort:
            variables["enable_thinking"] = body.reasoning_effort != "none"
            if effort := chat_format.nearest_effort(body.reasoning_effort):
                variables["reasoning_effort"] = effort
        for name, value in body.chat_template_kwargs.items():
            if value is not None or name not in variables:  # As in vLLM, null keeps a default.
                variables[name] = value
        if tools:
            variables["tools"] = tools
        if body.documents:
            variables["documents"] = body.documents
        return {name: value for name, value in variables.items() if name not in _RESERVED}


def _log_choices(config: ChatConfig, chat_format: ChatFormat) -> None:
    name = chat_format.tool_format or "hermes"
    if not chat_format.shows_tools:
        log.info(
            "The chat template ignores tools, so Stoker describes them and asks for %s calls", name
        )
    elif not chat_format.tool_format:
        log.info("The chat template shows no known format of tool calls, so Stoker asks for hermes")
    elif not config.tool_format:
        log.info("Tool calls are read as %s, going by the chat template", name)
    if chat_format.markers and not config.reasoning_format:
        log.info("Chat completions keep reasoning in the content; --reasoning-parser splits it off")
    if unread := [name for name in config.template_kwargs if name not in chat_format.source]:
        names = printable(", ".join(unread))
        log.warning("--default-chat-template-kwargs: the template never reads %s", names)
