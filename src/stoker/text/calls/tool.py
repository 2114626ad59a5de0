"""A tool's schema, and the values of its arguments."""

import ast
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from stoker.text.template import without_surrogates

Schema = dict[str, Any]

MAX_ALTERNATIVES = 256  # References may form cycles.

_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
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
    def properties(self) -> dict[str, Any]:
        found = (part.get("properties") for part in self.parts(self.parameters))
        return {key: s for each in found if isinstance(each, dict) for key, s in each.items()}

    def types(self, schema: object) -> set[str]:
        """The JSON types that a part of the schema names. Empty, if it takes any."""
        found: set[str] = set()
        for part in self.parts(schema):
            named = listed(part, "type") or [part.get("type")]
            found.update(name for name in named if isinstance(name, str))
            for value in values_of(part):
                found |= _TYPES[type(value)]
        return found

    def parts(self, schema: object) -> list[Schema]:
        """A schema, and those that it refers to or is made of."""
        parts = [schema]
        for part in parts:
            if isinstance(part, dict) and len(parts) < MAX_ALTERNATIVES:
                parts.append(self._follow(part.get("$ref")))
                for key in ("anyOf", "oneOf", "allOf"):
                    parts += listed(part, key)
        return [part for part in parts if isinstance(part, dict)]

    def _follow(self, reference: object) -> object:
        if not isinstance(reference, str) or not reference.startswith("#"):
            return None
        node: object = self.parameters
        for key in reference.split("/")[1:]:
            key = key.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node


def listed(schema: Schema, key: str) -> list[Any]:
    value = schema.get(key)
    return value if isinstance(value, list) else []


def values_of(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else listed(schema, "enum")


def to_json(value: object) -> str:
    return without_surrogates(json.dumps(value, ensure_ascii=False))


def typed(text: str, types: set[str]) -> str:
    """As JSON, a value written in JSON or in Python. What is neither is taken as a string."""
    for read in (json.loads, _literal):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = read(text.strip())
            json.dumps(value, allow_nan=False)
            # Where strings are written bare, quotes are part of them.
            if "string" not in types or _TYPES.get(type(value), set()) & types - {"string"}:
                return to_json(value)
    return to_json(text)


def _literal(text: str) -> object:
    return ast.literal_eval(_JsonWords().visit(ast.parse(text, _SOURCE, "eval")))


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node
