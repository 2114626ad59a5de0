"""The fallback tool prompt, for a model whose chat template does not describe tools or calls."""

from collections.abc import Sequence
from typing import Any

from stoker.text.tool_parsers.abstract_tool_parser import ToolParser
from stoker.text.tool_parsers.tool import ToolCall, to_json

# Follows tool results. Without it a small model repeats its call, and an agent never finishes.
AFTER_RESULTS = "\nAnswer in plain text if you now can."
_EXAMPLE = ToolCall("<tool name>", {"<argument>": "<value>"})


def describe_tools(tools: Sequence[dict[str, Any]]) -> str:
    """The part of the system prompt that lists the tools."""
    return f"You have access to the following tools:\n<tools>{to_json(tools)}</tools>"


def describe_calls(tool_parser: type[ToolParser]) -> str:
    """The part of the system prompt that shows how to write a call.

    The example has no JSON strings of its own, since a small model copies those into its calls.
    """
    example = tool_parser.format_calls([_EXAMPLE]).replace(to_json(_EXAMPLE.name), _EXAMPLE.name)
    example = example.replace(to_json(_EXAMPLE.arguments), "<JSON object>")
    return (
        f"To call tools, reply in exactly this format:\n{example}\n"
        "When you have their results, or need no tool, answer in plain text."
    )


def describe_result(text: str) -> str:
    """A tool's result as a user's message, for a template that has no role for results."""
    return f"<tool_response>\n{text}\n</tool_response>"
