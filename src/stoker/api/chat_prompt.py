"""From a conversation in a request to the text of a prompt."""

from typing import Any, Literal, Protocol

from stoker.config import ChatConfig
from stoker.errors import RequestError
from stoker.text.conversation import ChatFormat
from stoker.text.template import ChatTemplate, Message, TemplateFailed
from stoker.text.tokenizer import Tokenizer

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# A keyword argument may not stand in for the template, or for what the request says elsewhere.
_RESERVED = ("chat_template", "messages", "add_generation_prompt", "tokenize")


class Conversation(Protocol):
    messages: list[Message]
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any] | None
    documents: list[dict[str, Any]] | None
    reasoning_effort: Effort | None
    add_generation_prompt: bool | None
    continue_final_message: bool
    chat_template: str | None
    chat_template_kwargs: dict[str, Any]


class ChatPrompter:
    def __init__(
        self, config: ChatConfig, tokenizer: Tokenizer | None, template: ChatTemplate | None
    ) -> None:
        self._config, self._tokenizer = config, tokenizer
        self._format = ChatFormat(template, config.content_format) if template else None

    def render(self, body: Conversation) -> str:
        if not body.messages:
            raise RequestError("messages is empty.", param="messages")
        if body.continue_final_message and body.add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                param="continue_final_message",
            )
        opening = body.add_generation_prompt
        return self._format_for(body).render(
            body.messages,
            self._variables(body),
            add_generation_prompt=not body.continue_final_message if opening is None else opening,
            continue_final=body.continue_final_message,
        )

    def _format_for(self, body: Conversation) -> ChatFormat:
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
            return ChatFormat(template, self._config.content_format)
        if self._format is None:
            raise RequestError(
                "This model has no chat template, so it cannot take messages.",
                "Use /v1/completions, or start the server with --chat-template.",
                param="messages",
            )
        return self._format

    def _variables(self, body: Conversation) -> dict[str, Any]:
        variables = dict(self._config.template_kwargs)
        if body.reasoning_effort:
            variables["reasoning_effort"] = body.reasoning_effort
            variables["enable_thinking"] = body.reasoning_effort != "none"
        variables |= body.chat_template_kwargs
        if body.tools and not (self._config.exclude_unused_tools and body.tool_choice == "none"):
            variables["tools"] = body.tools
        if body.documents:
            variables["documents"] = body.documents
        return {name: value for name, value in variables.items() if name not in _RESERVED}
