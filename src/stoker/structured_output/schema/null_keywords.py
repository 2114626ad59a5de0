"""Treats a null keyword as absent. Clients that keep a schema in a struct write null for unset."""

from typing import Any

_NULLABLE_KEYWORDS = frozenset(
    (
        *("properties", "patternProperties", "additionalProperties", "required"),
        *("items", "prefixItems", "pattern", "multipleOf", "enum", "anyOf", "oneOf", "allOf"),
        *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    )
)
_LITERAL_KEYWORDS = ("const", "enum")


def remove_null_keywords(schema: dict[str, Any]) -> None:
    """Delete null keywords in place, at any depth, except inside `const` and `enum` values."""
    nodes: list[Any] = [schema]
    for node in nodes:
        if isinstance(node, list):
            nodes += node
        elif isinstance(node, dict):
            for keyword in _NULLABLE_KEYWORDS.intersection(node):
                if node[keyword] is None:
                    del node[keyword]
            nodes += [value for key, value in node.items() if key not in _LITERAL_KEYWORDS]
