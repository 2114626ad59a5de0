"""Resolves the references in a tool's JSON schema, in time linear in the schema's size.

References may form cycles, and many may lead to one definition, so each node is read once.
"""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
COMBINATORS = ("anyOf", "oneOf", "allOf")
ANY_STRING = "any string"  # Accompanies "string" in a set of types if no enum or const narrows it.

_TYPE_NAMES = {name for names in JSON_TYPES.values() for name in names}
# Keywords whose values are data, and not schemas.
_DATA_KEYWORDS = ("const", "enum")
# Keywords whose values are keyed by the names of an object's properties.
_PROPERTY_KEYWORDS = (
    "properties",
    "patternProperties",
    "dependencies",
    "dependentSchemas",
    "dependentRequired",
)
_DEFINITION_KEYWORDS = ("$defs", "definitions")
# Keywords that constrain nothing, or are needed only to resolve references.
_DROPPED_KEYWORDS = {
    "title",
    "description",
    "default",
    "examples",
    "$comment",
    "$id",
    "$anchor",
    *_DEFINITION_KEYWORDS,
}


class Fragment(NamedTuple):
    """A schema without annotations or definitions, whose references point into a flat `$defs`."""

    schema: Any
    characters: int  # Its length as JSON.
    targets: dict[str, Any]  # The schemas that it refers to, by their names in `$defs`.


class SchemaResolver:
    """Resolves `$ref` within one root schema, and caches what it finds.

    Nodes are identified by `id()`, so every node passed in must belong to the root.
    """

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._targets: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._fragments: dict[int, Fragment] = {}
        self._combined: dict[tuple[str | int, ...], Schema] = {}

    def parts(self, schema: object, through: Iterable[str] = COMBINATORS) -> Iterator[Schema]:
        """Yield a schema, its references and the schemas under `through` keywords, once each."""
        queue = [schema] if isinstance(schema, dict) else []
        seen = {id(schema)}
        for part in queue:
            yield part
            for child in self._children(part, through):
                if id(child) not in seen:
                    seen.add(id(child))
                    queue.append(child)

    def types(self, schemas: Iterable[object]) -> dict[int, set[str]]:
        """The JSON types that each schema or any of its parts names, by `id()`."""
        parts = list(self.parts({"anyOf": list(schemas)}))[1:]
        types = {id(part): _own_types(part) for part in parts}
        parents: dict[int, list[int]] = {}
        for part in parts:
            for child in self._children(part):
                parents.setdefault(id(child), []).append(id(part))
        changed = list(types)
        while changed:  # There are few types, so a node changes only a few times.
            node = changed.pop()
            for parent in parents.get(node, ()):
                if not types[node] <= types[parent]:
                    types[parent] |= types[node]
                    changed.append(parent)
        return types

    def combined(self, keyword: str, schemas: list[object]) -> object:
        """One schema that joins several under `keyword`. It is kept, so no node reuses its id."""
        if len(schemas) == 1:
            return schemas[0]
        if keyword == "allOf" and any(each is False for each in schemas):
            return False
        return self._combined.setdefault((keyword, *map(id, schemas)), {keyword: schemas})

    def fragment(self, schema: object) -> Fragment:
        """A cached copy of the schema that can be embedded in a grammar."""
        if id(schema) not in self._fragments:
            targets: dict[str, Any] = {}
            copy = self._copy(schema, targets)
            self._fragments[id(schema)] = Fragment(copy, len(json.dumps(copy)), targets)
        return self._fragments[id(schema)]

    def _copy(self, node: object, targets: dict[str, Any]) -> Any:
        """Copy a node without annotations, and collect the targets of its references."""
        if isinstance(node, list):
            return [self._copy(each, targets) for each in node]
        if not isinstance(node, dict):
            return node
        copy = {}
        for key, value in node.items():
            if key in _DATA_KEYWORDS:
                copy[key] = value
            elif key in _PROPERTY_KEYWORDS and isinstance(value, dict):
                copy[key] = {name: self._copy(each, targets) for name, each in value.items()}
            elif key == "$ref" and isinstance(target := self._follow(value), dict | bool):
                name = self._names.setdefault(id(target), f"ref{len(self._names)}")
                copy[key] = f"#/$defs/{name}"
                targets[name] = target
            elif key not in _DROPPED_KEYWORDS:
                copy[key] = self._copy(value, targets)
        return copy

    def _children(self, part: Schema, through: Iterable[str] = COMBINATORS) -> list[Schema]:
        children = [self._follow(part["$ref"])] if "$ref" in part else []
        for key in through:
            if key in part:
                children += get_list(part, key)
        return [child for child in children if isinstance(child, dict)]

    def _follow(self, reference: object) -> object:
        """The cached target of a reference, or None if it has none."""
        if not isinstance(reference, str):
            return None
        if reference not in self._targets:
            self._targets[reference] = self._resolve(reference)
        return self._targets[reference]

    def _resolve(self, reference: str) -> object:
        """Find the node that a JSON pointer, an `$id` or an `$anchor` names."""
        document, _, pointer = reference.partition("#")
        if pointer and not pointer.startswith("/"):
            return self._labelled.get(f"#{pointer}")
        node: object = self._labelled.get(document) if document else self._root
        for token in pointer.split("/")[1:]:
            key = token.replace("~1", "/").replace("~0", "~")
            if isinstance(node, dict):
                node = node[key] if key in node else node.get(unquote(key))
            elif isinstance(node, list) and key.isdecimal() and len(key) < 10:
                node = node[int(key)] if int(key) < len(node) else None
            else:
                return None
        return node

    @cached_property
    def _labelled(self) -> dict[str, Schema]:
        """The nodes that have an `$id` or an `$anchor`."""
        found: dict[str, Schema] = {}
        nodes: list[object] = [self._root]
        for node in nodes:
            if isinstance(node, list):
                nodes += node
            elif isinstance(node, dict):
                nodes += node.values()
                for key, prefix in (("$id", ""), ("$anchor", "#")):
                    if isinstance(label := node.get(key), str):
                        found.setdefault(prefix + label, node)
        return found


def get_list(schema: Schema, key: str) -> list[Any]:
    """The list under this keyword, or an empty one if the value is missing or malformed."""
    value = schema.get(key)
    return value if isinstance(value, list) else []


def collect_declarations(parts: Iterable[Schema]) -> dict[str, list[object]]:
    """For each property, the schemas that these parts declare for it."""
    found: dict[str, list[object]] = {}
    for part in parts:
        if isinstance(properties := part.get("properties"), dict):
            for key, schema in properties.items():
                found.setdefault(key, []).append(schema)
    return found


def enum_values(schema: Schema) -> list[Any]:
    """The values that a schema's `const` or `enum` allows."""
    return [schema["const"]] if "const" in schema else get_list(schema, "enum")


def _own_types(schema: Schema) -> set[str]:
    """The JSON types that a schema names itself, leaving aside its parts."""
    named = get_list(schema, "type") or [schema.get("type")]
    types = {name if name in _TYPE_NAMES else "unknown" for name in named if isinstance(name, str)}
    values = enum_values(schema)
    if "string" in types and not values:
        types.add(ANY_STRING)
    for python_type in set(map(type, values)):
        types |= JSON_TYPES.get(python_type, set())
    return types
