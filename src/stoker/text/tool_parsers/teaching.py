"""What a model is told when its template says nothing of tools."""

from collections.abc import Sequence
from typing import Any

from stoker.text.tool_parsers.format import CallFormat
from stoker.text.tool_parsers.tool import Call, to_json

# Without it a small model makes the same call again, and an agent never finishes.
AFTER_RESULTS = "\nAnswer in plain text if you now can."
_EXAMPLE = Call("<tool name>", {"<argument>": "<value>"})


def describe_tools(tools: Sequence[dict[str, Any]]) -> str:
    return f"You have access to the following tools:\n<tools>{to_json(tools)}</tools>"


def describe_calls(calls: type[CallFormat]) -> str:
    """The example has no JSON strings of its own: a small model copies those into its calls."""
    example = calls.write([_EXAMPLE]).replace(to_json(_EXAMPLE.name), _EXAMPLE.name)
    example = example.replace(to_json(_EXAMPLE.arguments), "<JSON object>")
    return (
        f"To call tools, reply in exactly this format:\n{example}\n"
        "When you have their results, or need no tool, answer in plain text."
    )


def describe_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"
