"""The lists of parameters that a tool may be called with, where arguments are written one by one.

A schema that is a union at its top has one for each option. Further unions only add optional
parameters, since all their combinations could be exponentially many.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from stoker.text.tool_parsers.schemas import Schema, declarations, listed
from stoker.text.tool_parsers.tool import Tool

_CHARACTERS_PER_NODE = 10


class Parameter(NamedTuple):
    key: str | None  # None stands for any key.
    schema: object = None
    types: frozenset[str] = frozenset()
    required: bool = False


class _Option(NamedTuple):
    parts: list[Schema]  # All of them hold.
    keys: set[str]  # Those that it or its own options declare.


class _Arguments(NamedTuple):
    schemas: dict[str, object]
    required: set[str]


def signatures(tool: Tool, count_work: Callable[[int], None]) -> list[list[Parameter]]:
    """`count_work` is told how many nodes each option makes it read, and may raise."""
    found = list(_by_option(tool, count_work))
    types = tool.references.types(schema for schemas, _ in found for schema in schemas.values())
    return [
        [
            Parameter(key, schema, frozenset(types.get(id(schema), ())), key in required)
            for key, schema in schemas.items()
            if key and schema is not False
        ]
        for schemas, required in found
    ]


def _by_option(tool: Tool, count_work: Callable[[int], None]) -> Iterator[_Arguments]:
    references = tool.references
    common = list(references.parts(tool.parameters, through=("allOf",)))
    unions = ((key, listed(part, key)) for part in common for key in ("oneOf", "anyOf"))
    keyword, union = next((each for each in unions if each[1]), ("", []))

    options = []
    for schema in filter(_may_be_object, union):
        reached = list(references.parts(schema))
        count_work(_size(reached))
        parts = list(references.parts(schema, through=("allOf",)))
        options.append(_Option(parts, set(declarations(reached))))
    if not options:
        yield _arguments(tool, common, set(tool.properties))
        return

    of_options = {key for option in options for key in option.keys}
    in_common = declarations(common)
    shared = (tool.properties.keys() - of_options) | in_common.keys()
    if keyword == "oneOf":  # With the keys that are all it asks for, another option would match.
        shared -= _required(part for option in options if not option.keys for part in option.parts)
    for option in options:
        count_work(_size(common) + len(tool.properties))
        for key in option.keys & in_common.keys():  # These are copied, to join the option's own.
            characters = sum(references.fragment(each).characters for each in in_common[key])
            count_work(characters // _CHARACTERS_PER_NODE)
        yield _arguments(tool, common + option.parts, shared | option.keys)


def _arguments(tool: Tool, parts: list[Schema], allowed: set[str]) -> _Arguments:
    """Those that are required or allowed, in the order in which the parts declare them."""
    required, declared = _required(parts), declarations(parts)
    schemas: dict[str, object] = dict.fromkeys(sorted(required - tool.properties.keys()))
    for key in declared | tool.properties:
        if key not in required and key not in allowed:
            continue
        if key in declared:
            schemas[key] = tool.references.combined("allOf", declared[key])
        else:
            schemas[key] = tool.properties[key]
    return _Arguments(schemas, required)


def _required(parts: Iterable[Schema]) -> set[str]:
    return {str(key) for part in parts for key in listed(part, "required")}


def _may_be_object(schema: object) -> bool:
    if not isinstance(schema, dict):
        return schema is True
    return "object" in (listed(schema, "type") or [schema.get("type", "object")])


def _size(parts: list[Schema]) -> int:
    keywords = (value for part in parts for value in part.values())
    return len(parts) + sum(len(value) for value in keywords if isinstance(value, dict | list))
