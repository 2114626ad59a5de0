"""Reads the `tools` and `tool_choice` of a request."""

from typing import Any, NamedTuple

from stoker import checks
from stoker.errors import RequestError
from stoker.text.tool_parsers.tool import Tool

MAX_TOOLS = 2048
MAX_NAME_CHARACTERS = 256


class ToolConfig(NamedTuple):
    """Which tools the model is shown, and which it may or must call."""

    definitions: list[dict[str, Any]]  # For the chat template, as they were sent.
    tools: dict[str, Tool]  # Those that may be called, by name.
    is_required: bool = False  # The model must call a tool.
    is_named: bool = False  # `tool_choice` names that tool.
    allows_parallel: bool = True
    field: str = "tools"  # The request field to name in an error.


def parse_tool_config(
    definitions: list[dict[str, Any]],
    tool_choice: str | dict[str, Any] | None,
    allows_parallel: bool,
    field: str = "tools",
    choice_field: str = "tool_choice",
) -> ToolConfig:
    """Check the tool definitions, and apply `tool_choice` to them."""
    checks.require_at_most(field, definitions, MAX_TOOLS)
    parsed = [_parse_tool(each, field, index) for index, each in enumerate(definitions)]
    tools = {tool.name: tool for tool in parsed}

    def find_tool(reference: object) -> Tool:
        name = _get(_get(reference, "function"), "name")
        if not isinstance(name, str):
            raise RequestError(
                f'{choice_field} must be "none", "auto" or "required", or name a function.',
                param=choice_field,
            )
        if name not in tools:
            raise RequestError(
                f"{choice_field} names {checks.short_repr(name)}, which is not in {field}.",
                param=choice_field,
            )
        return tools[name]

    allowed_tools = _get(tool_choice, "allowed_tools")
    if isinstance(references := _get(allowed_tools, "tools"), list):
        tools = {tool.name: tool for tool in map(find_tool, references)}
        definitions = [
            each for each, tool in zip(definitions, parsed, strict=True) if tool.name in tools
        ]
        tool_choice = _get(allowed_tools, "mode")
    is_required = tool_choice == "required"
    if is_required and not tools:
        raise RequestError(f'{choice_field} "required" needs {field}.', param=choice_field)
    if tool_choice == "none":
        return ToolConfig(definitions, {})
    if tool_choice in (None, "auto", "required"):
        return ToolConfig(
            definitions, tools, is_required, allows_parallel=allows_parallel, field=field
        )
    tool = find_tool(tool_choice)
    return ToolConfig(
        definitions,
        {tool.name: tool},
        is_required=True,
        is_named=True,
        allows_parallel=False,
        field=field,
    )


def _parse_tool(definition: dict[str, Any], field: str, index: int) -> Tool:
    path = f"{field}[{index}]"
    if (kind := definition.get("type") or "function") != "function":
        raise RequestError(
            f"{path} is of type {checks.short_repr(kind)}, but only functions can be called.",
            param=field,
        )
    function = definition.get("function")
    name = _get(function, "name")
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise RequestError(
            f"{path} needs a function with a name of 1 to {MAX_NAME_CHARACTERS} characters.",
            param=field,
        )
    parameters = _get(function, "parameters")
    if not isinstance(parameters, dict | None):
        raise RequestError(f"The parameters of {path} must be a JSON schema.", param=field)
    return Tool(name, parameters or {}, _get(function, "strict") is True)


def _get(value: object, key: str) -> Any:
    """`value[key]`, or None if the key is missing or `value` is not a dict."""
    return value.get(key) if isinstance(value, dict) else None
