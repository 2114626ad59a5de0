"""Applies the chat template to a conversation."""

import logging
from typing import Any, NamedTuple

from stoker.config import ChatConfig
from stoker.engine.chat.parser_report import check_parsers, log_parsers
from stoker.engine.chat.tools import ToolConfig, parse_tool_config
from stoker.engine.client_input import ClientInput
from stoker.errors import RequestError, UsageError
from stoker.ipc.engine_messages import ReasoningConfig
from stoker.logs import escape_control_chars
from stoker.text import reasoning
from stoker.text.answer_markers import AnswerMarkers
from stoker.text.content_parts import plain_text
from stoker.text.conversation import Effort, TemplateAdapter
from stoker.text.harmony.adapter import HarmonyAdapter, uses_harmony
from stoker.text.harmony.header import find_prompt_end
from stoker.text.harmony.parser import HarmonyContinuationParser, HarmonyParser
from stoker.text.markers import first_tag
from stoker.text.template import ChatTemplate, Message, TemplateFailed
from stoker.text.tokenizer import Tokenizer
from stoker.text.tool_parsers.abstract_tool_parser import ToolParser

log = logging.getLogger(__name__)

# chat_template_kwargs may not replace the template, or what the request says in other fields.
_RESERVED_VARIABLES = ("chat_template", "messages", "add_generation_prompt", "tokenize")
_DROPS_USER = "leaves out what the user says"
_NEEDS_CONTENT = "force_nonempty_content"  # Nemotron's variable, which is for the parser.


class Conversation(ClientInput, kw_only=True):
    """The fields of a chat completion that decide its prompt. Other protocols translate to them."""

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

    def parse_tools(self) -> ToolConfig:
        """Read `tools` and `tool_choice`, or else the older `functions` and `function_call`."""
        if self.tools or not self.functions:
            return parse_tool_config(self.tools, self.tool_choice, self.parallel_tool_calls)
        tools = [{"type": "function", "function": function} for function in self.functions]
        tool_choice = self.function_call
        if isinstance(tool_choice, dict):
            tool_choice = {"function": tool_choice}
        return parse_tool_config(
            tools,
            tool_choice,
            allows_parallel=False,
            field="functions",
            choice_field="function_call",
        )


class RenderedPrompt(NamedTuple):
    """A rendered conversation, and how to parse the output that follows it."""

    text: str
    tool_config: ToolConfig
    tool_parser: type[ToolParser]
    reasoning: ReasoningConfig | None  # None: the output cannot begin with reasoning.
    answer_markers: AnswerMarkers | None
    # In the Harmony format, `tool_parser` reads the reasoning too, and `reasoning` is None.
    is_harmony: bool = False
    may_reason: bool = True  # False: the request turned reasoning off, which no such prompt can.
    asks_for_reasoning: bool = False  # A variable turned it on. The model may open it itself.
    num_earlier_calls: int = 0  # Some formats number their calls through the conversation.
    needs_content: bool = False  # A reply that has only reasoning repeats it as its content.


class ChatRenderer:
    """Renders conversations with the model's chat template, the operator's or a request's own."""

    def __init__(
        self,
        config: ChatConfig,
        tokenizer: Tokenizer | None,
        template: ChatTemplate | None,
        *,
        generates: bool = True,
    ) -> None:
        """Unless the model `generates`, there is no output to parse, and nothing is reported."""
        self.template = template
        self._config = config
        self._generates = generates
        self._tokenizer = tokenizer
        self._adapter: TemplateAdapter | None = None
        self._tool_adapter: TemplateAdapter | None = None  # For requests with tools.
        if template:
            self._adapter = self._tool_adapter = self._make_adapter(template)
            if template.tool_use_template:
                self._tool_adapter = self._make_adapter(template.tool_use_template)
            if generates:
                _check_template(config, template, self._adapter, self._tool_adapter)

    @property
    def uses_harmony(self) -> bool:
        return isinstance(self._adapter, HarmonyAdapter)

    def render(self, conversation: Conversation) -> str:
        """The text of the prompt."""
        return self.render_prompt(conversation).text

    def render_prompt(self, conversation: Conversation) -> RenderedPrompt:
        """The text of the prompt, with the tool parser and reasoning markers for its output."""
        if not conversation.messages:
            raise RequestError("messages is empty.", param="messages")
        continue_final = conversation.continue_final_message
        add_generation_prompt = conversation.add_generation_prompt
        if continue_final and add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                param="continue_final_message",
            )
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final
        tool_config = conversation.parse_tools()
        shown_tools = tool_config.definitions
        if not tool_config.tools and self._config.exclude_tools_when_tool_choice_none:
            shown_tools = []
        adapter = self._select_adapter(conversation, has_tools=bool(shown_tools))
        variables = self._build_variables(conversation, shown_tools, adapter)
        text = adapter.render(
            conversation.messages,
            variables,
            add_generation_prompt=add_generation_prompt,
            continue_final=continue_final,
            may_call=bool(tool_config.tools),
        )
        if isinstance(adapter, HarmonyAdapter):
            is_in_body = find_prompt_end(text) == "body"
            parser = HarmonyContinuationParser if is_in_body else HarmonyParser
            may_reason = variables.get("enable_thinking") is not False
            return RenderedPrompt(
                text, tool_config, parser, None, None, is_harmony=True, may_reason=may_reason
            )

        reasoning_parser = self._config.reasoning_parser
        prompt = RenderedPrompt(
            text,
            tool_config,
            adapter.tool_parser,
            None,
            self._find_answer_markers(adapter),
            asks_for_reasoning=reasoning.asks_for_reasoning(variables),
            num_earlier_calls=sum(len(m.get("tool_calls") or ()) for m in conversation.messages),
            needs_content=variables.get(_NEEDS_CONTENT) is True,
        )
        markers = adapter.parsers.reasoning_markers or (
            reasoning.THINK_MARKERS if reasoning_parser else None
        )
        if markers is None:
            return prompt
        prefill = plain_text(conversation.messages[-1].get("content")) if continue_final else None
        # A template that can open the reasoning itself decides whether there is any.
        assume_reasoning = (
            reasoning_parser is not None
            and not adapter.opens_reasoning
            and reasoning.assumes_reasoning(reasoning_parser, variables)
        )
        reasoning_config = reasoning.resolve_reasoning_config(
            markers, text, prefill, assume_reasoning
        )
        if adapter.has_header_as_end_marker and not prefill:
            reasoning_config = ReasoningConfig(*markers, starts_in_reasoning=False)
        return prompt._replace(reasoning=reasoning_config)

    def _find_answer_markers(self, adapter: TemplateAdapter) -> AnswerMarkers | None:
        """The markers to remove. A special token alone is left to `skip_special_tokens`."""
        markers = adapter.parsers.answer_markers
        if markers and not markers.starts and self._tokenizer:
            tag = first_tag(markers.end)
            if self._tokenizer.tag_ids([tag]).get(tag) in self._tokenizer.special_ids:
                return None
        return markers

    def _make_adapter(self, template: ChatTemplate) -> TemplateAdapter:
        tokenizer_config = self._tokenizer.tokenizer_config if self._tokenizer else {}
        is_harmony = uses_harmony(template.source, self._config)
        return (HarmonyAdapter if is_harmony else TemplateAdapter)(
            template,
            self._config.chat_template_content_format,
            self._config,
            tokenizer_config.get("response_template"),
        )

    def _select_adapter(self, conversation: Conversation, has_tools: bool) -> TemplateAdapter:
        source = conversation.chat_template or conversation.chat_template_kwargs.get(
            "chat_template"
        )
        if source and not self._config.trust_request_chat_template:
            raise RequestError(
                "This server does not run a chat_template sent in a request.",
                "Its operator can allow that with --trust-request-chat-template.",
                param="chat_template",
            )
        if source and self._tokenizer:
            try:
                template = ChatTemplate(str(source), self._tokenizer.special_tokens_map)
            except TemplateFailed as error:
                raise RequestError(
                    f"chat_template is not valid Jinja: {error}.", param="chat_template"
                ) from None
            adapter: TemplateAdapter | None = self._make_adapter(template)
        else:
            adapter = self._tool_adapter if has_tools else self._adapter
        if adapter is None:
            other_way = "Use /v1/completions" if self._generates else "Send text"
            raise RequestError(
                "This model has no chat template, so it cannot take messages.",
                f"{other_way}, or start the server with --chat-template.",
                param="messages",
            )
        if adapter.drops_user_message:
            raise RequestError(
                f"The chat template {_DROPS_USER}.",
                "Send another." if source else "Start the server with --chat-template.",
                param="chat_template" if source else "messages",
            )
        return adapter

    def _build_variables(
        self, conversation: Conversation, tools: list[dict[str, Any]], adapter: TemplateAdapter
    ) -> dict[str, Any]:
        """The template's variables: the server's defaults, overridden by the request."""
        variables = dict(self._config.default_chat_template_kwargs)
        if conversation.reasoning_effort:
            variables["enable_thinking"] = conversation.reasoning_effort != "none"
            if effort := adapter.nearest_effort(conversation.reasoning_effort):
                variables["reasoning_effort"] = effort
        for name, value in conversation.chat_template_kwargs.items():
            if value is not None or name not in variables:  # As in vLLM, null keeps a default.
                variables[name] = value
        if tools:
            variables["tools"] = tools
        if conversation.documents:
            variables["documents"] = conversation.documents
        return {name: value for name, value in variables.items() if name not in _RESERVED_VARIABLES}


def _check_template(
    config: ChatConfig,
    template: ChatTemplate,
    adapter: TemplateAdapter,
    tool_adapter: TemplateAdapter,
) -> None:
    """Refuse flags that cannot work with the template, and log how its output will be parsed."""
    if adapter.drops_user_message or tool_adapter.drops_user_message:
        if config.chat_template:
            raise UsageError(
                f"--chat-template {_DROPS_USER}: it begins {template.source[:40]!r}.",
                "Check that it is the Jinja file that you meant.",
            )
        log.warning("The model's chat template %s. Pass one with --chat-template", _DROPS_USER)
    check_parsers(config, tool_adapter.parsers)
    log_parsers(config, tool_adapter)
    _warn_of_unused_kwargs(config, tool_adapter)


def _warn_of_unused_kwargs(config: ChatConfig, adapter: TemplateAdapter) -> None:
    if unused := [
        name
        for name in config.default_chat_template_kwargs
        if name not in adapter.source and name != _NEEDS_CONTENT
    ]:
        names = escape_control_chars(", ".join(unused))
        log.warning("--default-chat-template-kwargs: the template never reads %s", names)
