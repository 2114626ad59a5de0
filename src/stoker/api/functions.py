"""Functions in the shape of chat completions, for the tools of the other protocols."""

from typing import NoReturn

from stoker.api.nodes import Node
from stoker.api.wire import Json
from stoker.engine import checks

# Agents send it unasked, so it is left out where any other hosted tool is refused.
WEB_SEARCH = "web_search"


def function_tool(
    name: str, description: str | None, parameters: Json | None, strict: bool | None
) -> Json:
    function = {"name": name, "description": description or "", "parameters": parameters or {}}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def refuse_hosted(tool: Node) -> NoReturn:
    tool.refuse(
        f"is of type {checks.shown(tool.kind())}, a tool that Stoker cannot run",
        remedy="Leave it out, or offer it as a function that the client runs.",
    )


def obj(required: Json, optional: Json | None = None) -> Json:
    """The schema of an object with these properties and no others."""
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
    }


def typed(kind: str | list[str], description: str = "") -> Json:
    return {"type": kind} | ({"description": description} if description else {})


def string(description: str = "") -> Json:
    return typed("string", description)


def integer(description: str = "") -> Json:
    return typed("integer", description)


def enum(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


def array(items: Json, description: str = "", length: int | None = None) -> Json:
    bounds = {} if length is None else {"minItems": length, "maxItems": length}
    return typed("array", description) | {"items": items} | bounds
