"""Writes a schema as a Lark terminal, for a tool call argument that is generated without quotes."""

import json

from stoker.structured_output.protocol import GrammarError
from stoker.structured_output.schema import patterns, reader, scalars
from stoker.structured_output.schema.formula import EnumValues, String, make_term
from stoker.structured_output.schema.scalars import Schema
from stoker.structured_output.schema.solver import Solver
from stoker.text.lark_literals import literal


def to_lark_terminal(schema: Schema) -> str:
    """Return a Lark expression for the schema's strings and its enumerated values."""
    options: list[str] = []
    for shape in Solver().solve(make_term([reader.read(schema, lenient=False)])):
        if isinstance(shape, EnumValues):
            texts = (each if isinstance(each, str) else json.dumps(each) for each in shape.values)
            options += map(literal, texts)
        elif isinstance(shape, String):
            options.append(_write_string(shape))
    if not options:
        raise GrammarError("at #, nothing can match the schema")
    return " | ".join(options)


def _write_string(shape: String) -> str:
    """Return a string's constraints as regexes, without the formats built into llguidance."""
    quoted = scalars.write_string(shape) or {}
    regexes = []
    for condition in quoted.get("allOf", [quoted]):
        if "pattern" in condition:
            regexes.append(condition["pattern"][1:-1].replace(r"\d", "[0-9]"))  # Without anchors.
        elif condition.keys() & {"minLength", "maxLength"}:
            low, high = condition.get("minLength", 0), condition.get("maxLength")
            regexes.append(patterns.write(patterns.Repetition(patterns.ANY_CHARACTER, low, high)))
    required = [f"/{each}/" for each in regexes or [patterns.write(patterns.ANY_TEXT)]]
    return f"({' & '.join(required)})"
