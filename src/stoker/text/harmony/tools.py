"""Adapts tool definitions to gpt-oss's chat template, which writes them as TypeScript types."""

from typing import Any

from stoker.text.tool_parsers.tool import to_json

_MAX_DEPTH = 32  # A schema below this is shown as `any`, since the template's macro is recursive.
_KEYWORD_TYPES = {
    "description": str,
    "enum": list,
    "oneOf": list,
    "properties": dict,
    "required": list,
}


def adapt_tool(definition: object) -> object:
    """A copy on which the template does not fail. A valid one that it renders keeps its text."""
    if not isinstance(definition, dict) or not isinstance(definition.get("function"), dict):
        return definition  # Only chat_template_kwargs can hold this.
    function = dict(definition["function"])
    if not isinstance(function.get("description"), str):
        function["description"] = ""
    function["parameters"] = _adapt_schema(function.get("parameters"), 0)
    return definition | {"function": function}


def _adapt_schema(given: object, depth: int) -> dict[str, Any]:
    if not isinstance(given, dict) or depth > _MAX_DEPTH:
        return {}
    schema: dict[str, Any] = {
        k: v for k, v in given.items() if isinstance(v, _KEYWORD_TYPES.get(k, object))
    }
    if "properties" in schema:
        properties = schema["properties"].items()
        schema["properties"] = {key: _adapt_schema(each, depth + 1) for key, each in properties}
    if "oneOf" in schema:
        schema["oneOf"] = [_adapt_schema(each, depth + 1) for each in schema["oneOf"]]
    if "items" in schema:
        schema["items"] = _adapt_schema(schema["items"], depth + 1)
    # The template joins such a parameter's default to its comment as a string.
    has_options = schema.get("enum") or schema.get("oneOf")
    if depth == 1 and has_options and not isinstance(schema.get("default", ""), str):
        schema["default"] = to_json(schema["default"])
    return schema
