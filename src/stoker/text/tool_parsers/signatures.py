"""The parameter lists that a tool accepts, for parsers whose arguments are key-value pairs.

A schema that is a union at its top level has one list for each option. Further unions only add
optional parameters, since their combinations could be exponentially many.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from stoker.text.tool_parsers.schemas import Schema, collect_declarations, get_list
from stoker.text.tool_parsers.tool import Tool

_CHARACTERS_PER_NODE = 10


class Parameter(NamedTuple):
    """One argument that a tool accepts."""

    key: str | None  # None stands for any key.
    schema: object = None
    types: frozenset[str] = frozenset()
    required: bool = False


class _Option(NamedTuple):
    """One option of the union at the top level of a tool's schema."""

    parts: list[Schema]  # Schemas that all apply.
    keys: set[str]  # The properties that it or its nested options declare.


class _Arguments(NamedTuple):
    """The schema of each allowed argument, and the keys that are required."""

    schemas: dict[str, object]
    required: set[str]


def list_signatures(tool: Tool, count_work: Callable[[int], None]) -> list[list[Parameter]]:
    """List the parameters for each way to call the tool.

    `count_work` is told how many schema nodes each option takes to read, and may raise.
    """
    found = list(_arguments_by_option(tool, count_work))
    types = tool.resolver.types(schema for schemas, _ in found for schema in schemas.values())
    return [
        [
            Parameter(key, schema, frozenset(types.get(id(schema), ())), key in required)
            for key, schema in schemas.items()
            if key and schema is not False
        ]
        for schemas, required in found
    ]


def _arguments_by_option(tool: Tool, count_work: Callable[[int], None]) -> Iterator[_Arguments]:
    """Yield the arguments of each option of the top-level union, or else of the whole schema."""
    resolver = tool.resolver
    common = list(resolver.parts(tool.parameters, through=("allOf",)))
    unions = ((key, get_list(part, key)) for part in common for key in ("oneOf", "anyOf"))
    keyword, union = next((each for each in unions if each[1]), ("", []))

    options = []
    for schema in filter(_may_be_object, union):
        reached = list(resolver.parts(schema))
        count_work(_count_nodes(reached))
        parts = list(resolver.parts(schema, through=("allOf",)))
        options.append(_Option(parts, set(collect_declarations(reached))))
    if not options:
        yield _collect_arguments(tool, common, set(tool.properties))
        return

    option_keys = {key for option in options for key in option.keys}
    common_declarations = collect_declarations(common)
    shared = (tool.properties.keys() - option_keys) | common_declarations.keys()
    if keyword == "oneOf":
        # An option that only requires some keys would also match wherever those keys were given.
        shared -= _required_keys(
            part for option in options if not option.keys for part in option.parts
        )
    for option in options:
        count_work(_count_nodes(common) + len(tool.properties))
        for key in (
            option.keys & common_declarations.keys()
        ):  # Their schemas are copied into each option.
            characters = sum(
                resolver.fragment(each).characters for each in common_declarations[key]
            )
            count_work(characters // _CHARACTERS_PER_NODE)
        yield _collect_arguments(tool, common + option.parts, shared | option.keys)


def _collect_arguments(tool: Tool, parts: list[Schema], allowed: set[str]) -> _Arguments:
    """The arguments that are required or allowed, in the order in which `parts` declare them."""
    required = _required_keys(parts)
    declared = collect_declarations(parts)
    schemas: dict[str, object] = dict.fromkeys(sorted(required - tool.properties.keys()))
    for key in declared | tool.properties:
        if key not in required and key not in allowed:
            continue
        if key in declared:
            schemas[key] = tool.resolver.combined("allOf", declared[key])
        else:
            schemas[key] = tool.properties[key]
    return _Arguments(schemas, required)


def _required_keys(parts: Iterable[Schema]) -> set[str]:
    return {str(key) for part in parts for key in get_list(part, "required")}


def _may_be_object(schema: object) -> bool:
    if not isinstance(schema, dict):
        return schema is True
    return "object" in (get_list(schema, "type") or [schema.get("type", "object")])


def _count_nodes(parts: list[Schema]) -> int:
    """The number of nodes in these schemas, one level deep."""
    keywords = (value for part in parts for value in part.values())
    return len(parts) + sum(len(value) for value in keywords if isinstance(value, dict | list))
