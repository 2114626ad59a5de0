"""From a client's schema, pattern, choices or grammar to llguidance's Lark."""

import json
import re
from collections.abc import Iterator
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from stoker.grammar.protocol import Unusable
from stoker.messages import Grammar

MAX_SCHEMA_DEPTH = 64

# Keywords whose value is a schema or a list of them, and those that hold schemas by name.
_NESTING = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINING = ("anyOf", "oneOf", "allOf")
_NAMING = ("properties", "patternProperties", "$defs", "definitions")
# Schema generators write these. They rule nothing out, and llguidance would refuse them.
_IDLE: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "format": ("password", "binary", "path", "file-path", "directory-path"),
}
_LARK_PIECE = re.compile(r'%json\s*|"(?:\\.|[^"\\\n])*"|(?://|#).*|/(?:\\.|[^/\\])+/|<[^<>\s]+>')


def to_lark(grammar: Grammar) -> str:
    try:
        if grammar.kind == "json":
            return f"start: {_embedded(json.loads(grammar.text), grammar)}"
        if grammar.kind == "regex":
            return f"start: {_regex(grammar.text)}"
        if grammar.kind == "choice":
            return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, json.loads(grammar.text)))}"
        return "".join(_with_schemas(_from_gbnf(grammar.text), grammar))
    except json.JSONDecodeError as error:
        raise Unusable(f"the schema is not JSON: {error}") from None
    except RecursionError:
        raise Unusable("it is nested too deeply") from None


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex(pattern: str) -> str:
    # Clients expect \d to be an ASCII digit, which the numbers that they parse are made of.
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/" if pattern else '""'


def _from_gbnf(text: str) -> str:
    try:
        return any_to_lark(text)
    except Exception as error:  # The library raises nothing narrower.
        raise Unusable(f"it has no Lark rule `start`, and is not GBNF: {error}") from None


def _with_schemas(lark: str, grammar: Grammar) -> Iterator[str]:
    """The text, with each %json in it treated as a schema on its own would be."""
    copied = at = 0
    while piece := _LARK_PIECE.search(lark, at):
        at = piece.end()
        if piece[0].startswith("%json"):
            schema, at = json.JSONDecoder().raw_decode(lark, at)
            yield lark[copied : piece.start()] + _embedded(schema, grammar)
            copied = at
    yield lark[copied:]


def _embedded(schema: object, grammar: Grammar) -> str:
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise Unusable("a schema must be a JSON object")
    _tidy(schema, grammar.closed_objects, depth=1)
    own = schema.setdefault("x-guidance", {})
    if isinstance(own, dict) and not own.keys() & {"whitespace_pattern", "whitespace_flexible"}:
        pattern = grammar.whitespace
        own |= {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
    return f"%json {json.dumps(schema, ensure_ascii=False)}"


def _tidy(schema: Any, close: bool, depth: int) -> None:
    if not isinstance(schema, dict):
        return
    if depth > MAX_SCHEMA_DEPTH:
        raise Unusable(f"the schema is nested more than {MAX_SCHEMA_DEPTH} deep")
    for keyword, values in _IDLE.items():
        if keyword in schema and schema[keyword] in values:
            del schema[keyword]
    if close and schema.keys() & {"properties", "patternProperties"}:
        schema.setdefault("additionalProperties", False)
    for keyword, value in schema.items():
        if keyword in _NAMING and isinstance(value, dict):
            inner = list(value.values())
        elif keyword in _NESTING + _COMBINING:
            inner = value if isinstance(value, list) else [value]
        else:
            continue
        for each in inner:
            _tidy(each, close, depth + 1)
