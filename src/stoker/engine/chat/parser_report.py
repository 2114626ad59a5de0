"""Tells the operator which parsers a chat template gets, and refuses a name that cannot work."""

import difflib
import logging
from collections.abc import Iterable
from typing import get_args

from stoker.config import TEMPLATE_PARSER, ChatConfig, ReasoningParserName
from stoker.errors import UsageError
from stoker.text.conversation import TemplateAdapter
from stoker.text.parser_choice import (
    ParserChoice,
    is_derived_reasoning_parser,
    is_derived_tool_parser,
)
from stoker.text.tool_parsers import TOOL_PARSERS

log = logging.getLogger(__name__)


def check_parsers(config: ChatConfig, choice: ParserChoice) -> None:
    """Raise UsageError if a flag asks for a derived parser, and none has passed its check."""
    name = config.tool_call_parser
    if name and is_derived_tool_parser(name) and choice.calls_failure:
        default = choice.detected_name or "Stoker's own tool prompt"
        raise UsageError(
            _describe_failure("--tool-call-parser", name, choice.calls_failure, choice),
            f"{_suggest(name, TOOL_PARSERS)}Pass a --chat-template that renders tool calls, name "
            f"one of {', '.join(sorted(TOOL_PARSERS))}, or leave the flag out to use {default}.",
        )
    name = config.reasoning_parser
    if name and is_derived_reasoning_parser(name) and choice.markers_failure:
        raise UsageError(
            _describe_failure("--reasoning-parser", name, choice.markers_failure, choice),
            f"{_suggest(name, get_args(ReasoningParserName))}Pass a --chat-template that renders "
            "reasoning, name deepseek_r1 if the model always reasons and ends with </think>, or "
            "leave the flag out.",
        )


def log_parsers(config: ChatConfig, adapter: TemplateAdapter) -> None:
    """Log how tool calls and reasoning will be parsed, where no flag has chosen that."""
    choice = adapter.parsers
    if choice.response_template_failure:
        log.warning(
            "The tokenizer's response_template is not used: %s", choice.response_template_failure
        )
    if choice.calls_source:
        log.info(
            "%s a tool call parser derived from %s",
            _describe_fallback(config.tool_call_parser),
            choice.calls_source,
        )
    if not adapter.shows_tools:
        name = choice.tool_parser_name or ("such" if choice.calls_source else "hermes")
        log.info(
            "The chat template ignores tools, so Stoker describes them and asks for %s calls", name
        )
    elif not choice.knows_calls:
        log.info(
            "No format of tool calls can be derived, so Stoker asks for hermes: %s",
            choice.calls_failure,
        )
    elif choice.tool_parser_name and not config.tool_call_parser:
        log.info(
            "Using the tool call parser %s, detected from the chat template",
            choice.tool_parser_name,
        )
    if choice.reasoning_markers and is_derived_reasoning_parser(config.reasoning_parser):
        log.info(
            "%s the reasoning markers %r and %r, derived from %s",
            _describe_fallback(config.reasoning_parser),
            *choice.reasoning_markers,
            choice.markers_source,
        )
    is_content_marked = choice.answer_markers and choice.answer_markers.starts
    if choice.reasoning_markers and not (config.reasoning_parser or is_content_marked):
        log.info("Chat completions keep reasoning in the content; --reasoning-parser splits it off")


def _describe_fallback(name: str | None) -> str:
    """The start of the log line for a derived parser."""
    if name in (None, TEMPLATE_PARSER):
        return "Using"
    return f"Stoker has no parser named {name}, so it uses"


def _describe_failure(flag: str, name: str, reason: str, choice: ParserChoice) -> str:
    lack = "no parser" if name == TEMPLATE_PARSER else "Stoker has no parser of that name, and none"
    text = f"{flag} {name}: {lack} can be derived, because {reason}."
    if choice.response_template_failure:
        text += (
            f" The tokenizer's response_template is no help: {choice.response_template_failure}."
        )
    return text


def _suggest(name: str, known: Iterable[str]) -> str:
    """A question that names the nearest parser, or "" if none is near."""
    nearest = difflib.get_close_matches(name, [*known, TEMPLATE_PARSER], n=1, cutoff=0.7)
    return f"Did you mean {nearest[0]}? " if nearest and nearest[0] != name else ""
