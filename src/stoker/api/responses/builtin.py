"""The tools that OpenAI defines and the client runs, as functions with fixed schemas.

Each has its own types of item for a call and its output, which are translated here both ways.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.api.responses import protocol
from stoker.api.tool_schemas import array, enum, integer, object_of, of_type, string
from stoker.api.wire import Json


class BuiltinFunction(NamedTuple):
    """The function that stands for a built-in tool."""

    name: str  # The item for a call is of type NAME_call.
    schema: Json
    item_fields: Callable[[Json], Json]  # Builds that item's fields from valid arguments.


def describe_builtin(tool: protocol.BuiltinTool) -> str:
    """Write the description of a built-in tool that the model is given."""
    match tool:
        case protocol.ShellTool():
            return _describe_shell(tool)
        case protocol.LocalShellTool():
            return "Run a program, without a shell, and get its output. command is its argv."
        case protocol.ApplyPatchTool():
            return (
                "Change one file. To create it, diff is its lines, each after a +. To update it, "
                "diff is hunks: a bare @@ line, then lines after a space (3 of context), - or +. "
                "To delete it, diff is empty."
            )
        case protocol.ComputerTool():
            return _describe_computer(tool)


def _describe_shell(tool: protocol.ShellTool) -> str:
    description = "Run shell commands in order, and get the output and exit code of each."
    if isinstance(tool.environment, protocol.LocalEnvironment) and tool.environment.skills:
        description += "\n\nTo use one of these skills, first read the SKILL.md in its directory:"
        for skill in tool.environment.skills:
            description += f"\n- {skill.name} ({skill.path}): {skill.description}"
    return description


def _describe_computer(tool: protocol.ComputerTool) -> str:
    description = "Use the mouse and keyboard of a computer. You get a screenshot afterwards."
    if tool.display_width and tool.display_height:
        description += f" The screen has {tool.display_width}x{tool.display_height} pixels."
    if tool.environment:
        description += f" The environment is {tool.environment}."
    return description


def _patch_fields(arguments: Json) -> Json:
    if arguments["type"] == "delete_file":
        return {"operation": {"type": "delete_file", "path": arguments["path"]}}
    return {"operation": arguments}


_TIMEOUT = {"timeout_ms": integer()}
_XY = {"x": integer(), "y": integer()}
_HELD_KEYS = {"keys": array(string(), "Keys to hold meanwhile.")}
_BUTTON = enum("left", "right", "wheel", "back", "forward")
_ACTION = {
    "anyOf": [
        object_of({"type": enum("click"), "button": _BUTTON} | _XY, _HELD_KEYS),
        object_of({"type": enum("double_click", "move")} | _XY, _HELD_KEYS),
        object_of({"type": enum("drag"), "path": array(object_of(_XY))}, _HELD_KEYS),
        object_of(
            {"type": enum("scroll"), "scroll_x": integer(), "scroll_y": integer()} | _XY, _HELD_KEYS
        ),
        object_of({"type": enum("keypress"), "keys": array(string())}),
        object_of({"type": enum("type"), "text": string()}),
        object_of({"type": enum("screenshot", "wait")}),
    ]
}
_ENVIRONMENT = of_type("object") | {"additionalProperties": string()}

# By the tool's type.
BUILTINS = {
    "shell": BuiltinFunction(
        "shell",
        object_of({"commands": array(string())}, _TIMEOUT | {"max_output_length": integer()}),
        lambda arguments: {"action": arguments},
    ),
    "local_shell": BuiltinFunction(
        "local_shell",
        object_of(
            {"command": array(string())},
            {"working_directory": string(), "env": _ENVIRONMENT} | _TIMEOUT,
        ),
        lambda arguments: {"action": {"type": "exec", "env": {}} | arguments},
    ),
    "apply_patch": BuiltinFunction(
        "apply_patch",
        object_of(
            {"type": enum("create_file", "update_file", "delete_file")}
            | {"path": string(), "diff": string()}
        ),
        _patch_fields,
    ),
    "computer": BuiltinFunction(
        "computer",
        object_of({"actions": array(_ACTION)}),
        lambda arguments: arguments | {"pending_safety_checks": []},
    ),
    "computer_use_preview": BuiltinFunction(
        "computer",
        object_of({"action": _ACTION}),
        lambda arguments: arguments | {"pending_safety_checks": []},
    ),
}


def call_arguments(call: protocol.BuiltinCall) -> Json:
    """Recover the function arguments that the model would have written for a call's item."""
    match call:
        case protocol.ShellCall():
            return _without_nulls(call.action)
        case protocol.LocalShellCall():
            return {key: value for key, value in call.action.items() if value and key != "type"}
        case protocol.ApplyPatchCall():
            operation = _without_nulls(call.operation)
            return operation | {"diff": operation.get("diff", "")}
        case protocol.ComputerCall():
            if call.actions:
                return {"actions": [_without_nulls(action) for action in call.actions]}
            return {"action": _without_nulls(call.action)}


def format_shell(result: protocol.ShellCallOutput) -> str:
    """Write the result of a shell call as text, with a paragraph for each command."""
    if isinstance(result.output, str):
        return result.output
    paragraphs = []
    for command in result.output:
        outcome = command.outcome
        lines = ["Timed out." if outcome.type == "timeout" else f"Exit code: {outcome.exit_code}"]
        if command.stdout:
            lines.append(f"stdout:\n{command.stdout}")
        if command.stderr:
            lines.append(f"stderr:\n{command.stderr}")
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def format_patch(result: protocol.ApplyPatchCallOutput) -> str:
    """Write the result of an apply_patch call as text."""
    outcome = "The patch failed." if result.status == "failed" else "Done."
    return f"{outcome}\n{result.output}".rstrip()


def _without_nulls(members: dict[str, Any]) -> Json:
    return {key: value for key, value in members.items() if value is not None}
