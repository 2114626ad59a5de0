"""Decides whether a model's format is Harmony, and renders its prompts."""

from collections.abc import Sequence
from typing import Any

from stoker.config import ChatConfig
from stoker.errors import RequestError, UsageError
from stoker.text.conversation import Effort, TemplateAdapter
from stoker.text.derive.probes import Prober
from stoker.text.harmony.header import CHANNEL
from stoker.text.harmony.history import adapt_history, restore_headers
from stoker.text.harmony.parser import HarmonyParser
from stoker.text.harmony.tools import adapt_tool
from stoker.text.parser_choice import ParserChoice
from stoker.text.template import Message

_NEAREST_EFFORTS: dict[Effort, Effort] = {
    "none": "low",
    "minimal": "low",
    "xhigh": "high",
    "max": "high",
}


def uses_harmony(template: str, config: ChatConfig) -> bool:
    """Whether a flag names Harmony, or else there is no flag and the template's source shows it."""
    tool_parser, reasoning_parser = config.tool_call_parser, config.reasoning_parser
    if tool_parser != "openai" and reasoning_parser != "openai_gptoss":
        return not (tool_parser or reasoning_parser) and _shows_harmony(template)
    if tool_parser not in (None, "openai") or reasoning_parser not in (None, "openai_gptoss"):
        raise UsageError(
            f"--tool-call-parser {tool_parser} does not work with --reasoning-parser "
            f"{reasoning_parser}: in the Harmony format, one parser reads calls and reasoning.",
            "Name openai and openai_gptoss, or leave a flag out.",
        )
    return True


def _shows_harmony(template: str) -> bool:
    return all(marker in template for marker in HarmonyParser.template_markers)


class HarmonyAdapter(TemplateAdapter):
    """A chat template whose model writes Harmony.

    A conversation that gpt-oss's template renders whole keeps that text. A template without
    channels, which only a flag can bring here, gets the rewrites that any other does.
    """

    def nearest_effort(self, wanted: Effort) -> Effort:
        """The template prints any effort, but the model knows only low, medium and high."""
        return _NEAREST_EFFORTS.get(wanted, wanted)

    def render(
        self,
        messages: Sequence[Message],
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool = True,
        continue_final: bool = False,
        may_call: bool = False,
    ) -> str:
        if continue_final:
            _check_can_continue(messages[-1])
        if variables.get("enable_thinking") is False:
            variables = {"reasoning_effort": "low"} | variables
        if isinstance(tools := variables.get("tools"), list) and self.shows_tools:
            variables = variables | {"tools": [adapt_tool(tool) for tool in tools]}
        text = super().render(
            messages,
            variables,
            add_generation_prompt=add_generation_prompt,
            continue_final=continue_final,
            may_call=may_call,
        )
        return restore_headers(text)

    def _choose_parsers(
        self, prober: Prober, config: ChatConfig, response_template: object
    ) -> ParserChoice:
        return ParserChoice(HarmonyParser, "openai")

    def _adapt_tool_turn(self, message: Message) -> list[Message]:
        return [message] if _shows_harmony(self.source) else super()._adapt_tool_turn(message)

    def _arrange(self, messages: list[Message]) -> list[Message]:
        is_harmony = _shows_harmony(self.source)
        return super()._arrange(adapt_history(messages) if is_harmony else messages)


def _check_can_continue(message: Message) -> None:
    if message.get("tool_calls") or CHANNEL in str(message.get("content")):
        raise RequestError(
            "In the Harmony format, continue_final_message continues only the text of an answer, "
            f"and not a message with tool calls or {CHANNEL}.",
            param="continue_final_message",
        )
