"""A tool's schema, and the values of its arguments."""

import ast
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stoker.text.template import without_surrogates
from stoker.text.tool_parsers.loose_json import repair
from stoker.text.tool_parsers.schemas import JSON_TYPES, References, Schema, declarations

_WORDS = {"true": True, "false": False, "null": None}
_SOURCE = "<a model's output>"
warnings.filterwarnings("ignore", module=_SOURCE)  # A stray backslash is not for the server's log.


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False

    @cached_property
    def references(self) -> References:
        return References(self.parameters)

    @cached_property
    def properties(self) -> dict[str, Any]:
        """Each argument's schema. One that is declared in several places has all their types."""
        found = declarations(self.references.parts(self.parameters))
        return {key: self.references.combined("anyOf", schemas) for key, schemas in found.items()}

    @cached_property
    def types(self) -> dict[str, set[str]]:
        """The JSON types that each argument's schema names. Empty, if it takes any."""
        found = self.references.types(self.properties.values())
        return {key: found.get(id(schema), set()) for key, schema in self.properties.items()}


def to_json(value: object) -> str:
    return without_surrogates(json.dumps(value, ensure_ascii=False))


def typed(text: str, types: set[str]) -> str:
    """As JSON, a value written in JSON or in Python. What is neither is taken as a string."""
    for read in (json.loads, _literal, _loose):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text.strip())
            json.dumps(value, allow_nan=False)
            # Where strings are written bare, quotes are part of them.
            if "string" not in types or JSON_TYPES.get(type(value), set()) & types - {"string"}:
                return to_json(value)
    return to_json(text)


def _loose(text: str) -> object:
    return json.loads(repair(text))


def _literal(text: str) -> object:
    return ast.literal_eval(_JsonWords().visit(ast.parse(text, _SOURCE, "eval")))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node
