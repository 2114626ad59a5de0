"""Tools and tool calls, and the conversion of an argument's text to JSON."""

import ast
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stoker.text.template import without_surrogates
from stoker.text.tool_parsers.json_repair import repair_json
from stoker.text.tool_parsers.schemas import (
    JSON_TYPES,
    Schema,
    SchemaResolver,
    collect_declarations,
)

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_SOURCE_NAME = "<a model's output>"
# Python warns of an invalid escape in a model's string, which does not belong in the server's log.
warnings.filterwarnings("ignore", module=_SOURCE_NAME)


class ToolCall(NamedTuple):
    """A complete tool call."""

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Tool:
    """A function that a request offers. A strict tool's calls are constrained to its schema."""

    name: str
    parameters: Schema
    strict: bool = False

    @cached_property
    def resolver(self) -> SchemaResolver:
        return SchemaResolver(self.parameters)

    @cached_property
    def properties(self) -> dict[str, Any]:
        """Each argument's schema. One that is declared in several places has all their types."""
        found = collect_declarations(self.resolver.parts(self.parameters))
        return {key: self.resolver.combined("anyOf", schemas) for key, schemas in found.items()}

    @cached_property
    def types(self) -> dict[str, set[str]]:
        """The JSON types that each argument's schema names. The set is empty if it takes any."""
        found = self.resolver.types(self.properties.values())
        return {key: found.get(id(schema), set()) for key, schema in self.properties.items()}


def to_json(value: object) -> str:
    """JSON with non-ASCII characters unescaped, and lone surrogates replaced."""
    return without_surrogates(json.dumps(value, ensure_ascii=False))


def literal_to_json(text: str, types: set[str]) -> str:
    """Convert a JSON or Python literal to JSON. Any other text becomes a JSON string.

    `types` are those that the argument's schema names.
    """
    for parse in (json.loads, _parse_python_literal, _parse_repaired_json):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(text.strip())
            json.dumps(value, allow_nan=False)
            # A string parameter keeps the text as it is, quotes included, unless the value is of
            # another type that the parameter also takes.
            if "string" not in types or JSON_TYPES.get(type(value), set()) & (types - {"string"}):
                return to_json(value)
    return to_json(text)


def _parse_repaired_json(text: str) -> object:
    return json.loads(repair_json(text))


def _parse_python_literal(text: str) -> object:
    return ast.literal_eval(_JsonConstants().visit(ast.parse(text, _SOURCE_NAME, "eval")))


class _JsonConstants(ast.NodeTransformer):
    """Lets a Python literal contain JSON's true, false and null."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
