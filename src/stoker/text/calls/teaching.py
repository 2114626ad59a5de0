"""What a model is told when its template says nothing of tools."""

from collections.abc import Sequence
from typing import Any

from stoker.text.calls.format import CallFormat
from stoker.text.calls.tool import Call, to_json

# Without it a small model makes the same call again, and an agent never finishes.
AFTER_RESULTS = "\nAnswer in plain text if you now can."
_EXAMPLE = Call("function_name", {"argument_name": "value"})


def describe_tools(tools: Sequence[dict[str, Any]]) -> str:
    return f"You have access to the following tools:\n<tools>{to_json(tools)}</tools>"


def describe_calls(calls: type[CallFormat]) -> str:
    return (
        f"To call tools, reply in exactly this format:\n{calls.write([_EXAMPLE])}\n"
        "When you have their results, or need no tool, answer in plain text."
    )


def describe_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"
