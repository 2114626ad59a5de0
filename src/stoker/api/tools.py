"""The tools that a request offers, and what its tool_choice makes of them."""

from typing import Any, NamedTuple

from stoker.engine import checks
from stoker.errors import RequestError
from stoker.text.calls.tool import Tool

MAX_TOOLS = 2048
MAX_NAME_CHARACTERS = 256


class Offer(NamedTuple):
    shown: list[dict[str, Any]]  # For the template, as they were sent.
    tools: dict[str, Tool]  # Those that may be called.
    forced: bool = False
    named: bool = False
    parallel: bool = True
    field: str = "tools"


def read_offer(
    given: list[dict[str, Any]],
    choice: str | dict[str, Any] | None,
    parallel: bool,
    fields: tuple[str, str] = ("tools", "tool_choice"),
) -> Offer:
    field, choice_field = fields
    checks.at_most(field, given, MAX_TOOLS)
    every = [_tool(each, field, index) for index, each in enumerate(given)]
    tools = {tool.name: tool for tool in every}

    def chosen(reference: object) -> Tool:
        name = _member(_member(reference, "function"), "name")
        if not isinstance(name, str):
            raise RequestError(
                f'{choice_field} must be "none", "auto" or "required", or name a function.',
                param=choice_field,
            )
        if name not in tools:
            raise RequestError(
                f"{choice_field} names {checks.shown(name)}, which is not in {field}.",
                param=choice_field,
            )
        return tools[name]

    if isinstance(allowed := _member(_member(choice, "allowed_tools"), "tools"), list):
        tools = {tool.name: tool for tool in map(chosen, allowed)}
        given = [each for each, tool in zip(given, every, strict=True) if tool.name in tools]
        choice = _member(_member(choice, "allowed_tools"), "mode")
    if choice == "required" and not tools:
        raise RequestError(f'{choice_field} "required" needs {field}.', param=choice_field)
    if choice == "none":
        return Offer(given, {})
    if choice in (None, "auto", "required"):
        return Offer(given, tools, choice == "required", parallel=parallel, field=field)
    tool = chosen(choice)
    return Offer(given, {tool.name: tool}, forced=True, named=True, parallel=False, field=field)


def _tool(given: dict[str, Any], field: str, index: int) -> Tool:
    where, function = f"{field}[{index}]", given.get("function")
    if (kind := given.get("type") or "function") != "function":
        raise RequestError(
            f"{where} is of type {checks.shown(kind)}, but only functions can be called.",
            param=field,
        )
    name, parameters = _member(function, "name"), _member(function, "parameters")
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise RequestError(
            f"{where} needs a function with a name of 1 to {MAX_NAME_CHARACTERS} characters.",
            param=field,
        )
    if not isinstance(parameters, dict | None):
        raise RequestError(f"The parameters of {where} must be a JSON schema.", param=field)
    return Tool(name, parameters or {}, _member(function, "strict") is True)


def _member(value: object, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None
