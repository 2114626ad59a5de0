"""Null for a keyword that is not used, as clients write it who keep a schema in a struct."""

from typing import Any

_KEYWORDS = frozenset(
    (
        *("properties", "patternProperties", "additionalProperties", "required"),
        *("items", "prefixItems", "pattern", "multipleOf", "enum", "anyOf", "oneOf", "allOf"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        *(end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")),
    )
)
_VALUES = ("const", "enum")


def remove_nulls(schema: dict[str, Any]) -> None:
    nodes: list[Any] = [schema]
    for node in nodes:
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, dict):
            for keyword in _KEYWORDS.intersection(node):
                if node[keyword] is None:
                    del node[keyword]
            nodes += [value for key, value in node.items() if key not in _VALUES]
