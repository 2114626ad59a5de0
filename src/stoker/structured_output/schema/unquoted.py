"""A schema as a Lark terminal, for a string argument that is written without quotes."""

import json

from stoker.structured_output.protocol import Unusable
from stoker.structured_output.schema import leaves, patterns, reader
from stoker.structured_output.schema.leaves import Schema
from stoker.structured_output.schema.model import String, Values, term
from stoker.structured_output.schema.solver import Solver
from stoker.text.literals import literal


def terminal(schema: Schema) -> str:
    """The schema's strings and its other listed values."""
    options: list[str] = []
    for shape in Solver().shapes(term([reader.read(schema, lenient=False)])):
        if isinstance(shape, Values):
            texts = (each if isinstance(each, str) else json.dumps(each) for each in shape.values)
            options += map(literal, texts)
        elif isinstance(shape, String):
            options.append(_string(shape))
    if not options:
        raise Unusable("at #, nothing can match the schema")
    return " | ".join(options)


def _string(shape: String) -> str:
    """Of what llguidance would enforce between quotes, all but the formats that only it knows."""
    quoted = leaves.string(shape) or {}
    regexes = []
    for condition in quoted.get("allOf", [quoted]):
        if "pattern" in condition:
            regexes.append(condition["pattern"][1:-1].replace(r"\d", "[0-9]"))  # Without anchors.
        elif condition.keys() & {"minLength", "maxLength"}:
            low, high = condition.get("minLength", 0), condition.get("maxLength")
            regexes.append(patterns.write(patterns.Repetition(patterns.ANY_CHARACTER, low, high)))
    required = [f"/{each}/" for each in regexes or [patterns.write(patterns.ANY_TEXT)]]
    return f"({' & '.join(required)})"
