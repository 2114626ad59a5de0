"""The tools that OpenAI defines and the client runs, as functions with fixed schemas.

Each has its own types of item for a call and its output, which are translated here both ways.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from stoker.api.functions import array, enum, integer, obj, string, typed
from stoker.api.nodes import Node
from stoker.api.wire import Json


class Builtin(NamedTuple):
    name: str  # Of the function. A call's item is of type NAME_call.
    schema: Json
    describe: Callable[[Node], str]
    fields: Callable[[Json], Json]  # Those of a call's item, from arguments that fit the schema.


def _describe_shell(tool: Node) -> str:
    description = "Run shell commands in order, and get the output and exit code of each."
    if skills := tool.child("environment").children("skills"):
        description += "\n\nTo use one of these skills, first read the SKILL.md in its directory:"
        for skill in skills:
            name, path = skill.need("name", str), skill.need("path", str)
            description += f"\n- {name} ({path}): {skill.get('description', str) or ''}"
    return description


def _describe_local_shell(tool: Node) -> str:
    return "Run a program, without a shell, and get its output. command is its argv."


def _describe_patch(tool: Node) -> str:
    return (
        "Change one file. To create it, diff is its lines, each after a +. To update it, diff is "
        "hunks: a bare @@ line, then lines after a space (3 of context), - or +. "
        "To delete it, diff is empty."
    )


def _describe_computer(tool: Node) -> str:
    description = "Use the mouse and keyboard of a computer. You get a screenshot afterwards."
    width, height = tool.get("display_width", int), tool.get("display_height", int)
    if width and height:
        description += f" The screen has {width}x{height} pixels."
    if environment := tool.get("environment", str):
        description += f" The environment is {environment}."
    return description


def _patch_fields(arguments: Json) -> Json:
    if arguments["type"] == "delete_file":
        return {"operation": {"type": "delete_file", "path": arguments["path"]}}
    return {"operation": arguments}


_TIMEOUT = {"timeout_ms": integer()}
_XY = {"x": integer(), "y": integer()}
_HELD = {"keys": array(string(), "Keys to hold meanwhile.")}
_BUTTON = enum("left", "right", "wheel", "back", "forward")
_ACTION = {
    "anyOf": [
        obj({"type": enum("click"), "button": _BUTTON} | _XY, _HELD),
        obj({"type": enum("double_click", "move")} | _XY, _HELD),
        obj({"type": enum("drag"), "path": array(obj(_XY))}, _HELD),
        obj({"type": enum("scroll"), "scroll_x": integer(), "scroll_y": integer()} | _XY, _HELD),
        obj({"type": enum("keypress"), "keys": array(string())}),
        obj({"type": enum("type"), "text": string()}),
        obj({"type": enum("screenshot", "wait")}),
    ]
}
_ENVIRONMENT = typed("object") | {"additionalProperties": string()}

# By the tool's type.
BUILTINS = {
    "shell": Builtin(
        "shell",
        obj({"commands": array(string())}, _TIMEOUT | {"max_output_length": integer()}),
        _describe_shell,
        lambda arguments: {"action": arguments},
    ),
    "local_shell": Builtin(
        "local_shell",
        obj(
            {"command": array(string())},
            {"working_directory": string(), "env": _ENVIRONMENT} | _TIMEOUT,
        ),
        _describe_local_shell,
        lambda arguments: {"action": {"type": "exec", "env": {}} | arguments},
    ),
    "apply_patch": Builtin(
        "apply_patch",
        obj(
            {"type": enum("create_file", "update_file", "delete_file")}
            | {"path": string(), "diff": string()}
        ),
        _describe_patch,
        _patch_fields,
    ),
    "computer": Builtin(
        "computer",
        obj({"actions": array(_ACTION)}),
        _describe_computer,
        lambda arguments: arguments | {"pending_safety_checks": []},
    ),
    "computer_use_preview": Builtin(
        "computer",
        obj({"action": _ACTION}),
        _describe_computer,
        lambda arguments: arguments | {"pending_safety_checks": []},
    ),
}


def arguments_of(call: Node) -> Json:
    """What the model would have written for this item."""
    match call.kind():
        case "shell_call":
            return _without_nulls(call.need("action", dict))
        case "local_shell_call":
            action = call.need("action", dict)
            return {key: value for key, value in action.items() if value and key != "type"}
        case "apply_patch_call":
            operation = _without_nulls(call.need("operation", dict))
            return operation | {"diff": operation.get("diff", "")}
        case _ if call.get("actions", list):
            return {"actions": [_without_nulls(each.value) for each in call.children("actions")]}
        case _:
            return {"action": _without_nulls(call.child("action").value)}


def shell_output(item: Node) -> str:
    """A `shell_call_output`, with a paragraph for each command."""
    if isinstance(text := item.value.get("output"), str):
        return text
    paragraphs = []
    for command in item.children("output"):
        outcome = command.child("outcome")
        timed_out = outcome.kind() == "timeout"
        lines = ["Timed out." if timed_out else f"Exit code: {outcome.get('exit_code', int)}"]
        for stream in ("stdout", "stderr"):
            if text := command.get(stream, str):
                lines.append(f"{stream}:\n{text}")
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def patch_output(item: Node) -> str:
    outcome = "The patch failed." if item.get("status", str) == "failed" else "Done."
    return f"{outcome}\n{item.get('output', str) or ''}".rstrip()


def _without_nulls(members: dict[str, Any]) -> Json:
    return {key: value for key, value in members.items() if value is not None}
