"""From a client's schema, pattern, choices or grammar to llguidance's Lark."""

import json
import re
from collections.abc import Iterator

import llguidance

from stoker.ipc.engine_messages import SCHEMA_OWNER_KEYWORD, UNQUOTED_KEYWORD, Grammar
from stoker.structured_output.protocol import Unusable
from stoker.structured_output.schema import unquoted
from stoker.structured_output.schema.nulls import remove_nulls
from stoker.structured_output.schema.rewrite import rewrite
from stoker.text.literals import literal

_LARK_PIECE = re.compile(r'%json\s*|"(?:\\.|[^"\\\n])*"|(?://|#).*|/(?:\\.|[^/\\])+/|<[^<>\s]+>')


def to_lark(grammar: Grammar) -> str:
    try:
        if grammar.kind == "json":
            schema = json.loads(grammar.text.removeprefix("\ufeff"))
            return f"start: {_embedded(schema, grammar)}"
        if grammar.kind == "regex":
            return f"start: {_regex(grammar.text)}"
        if grammar.kind == "choice":
            return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, json.loads(grammar.text)))}"
        return "".join(_with_schemas(grammar.text.removeprefix("\ufeff"), grammar))
    except json.JSONDecodeError as error:
        raise Unusable(f"the schema is not JSON: {error}") from None
    except RecursionError:
        raise Unusable("it is nested too deeply") from None


def _regex(pattern: str) -> str:
    # Clients expect \d to be an ASCII digit, which the numbers that they parse are made of.
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/" if pattern else '""'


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
    remove_nulls(schema)
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict):
        raise Unusable("at #/x-guidance, the value must be an object")
    if not options.keys() & {"whitespace_pattern", "whitespace_flexible"}:
        pattern = grammar.whitespace_pattern
        options |= {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}
    lenient = options.get("lenient") is True
    try:
        if schema.get(UNQUOTED_KEYWORD):
            return unquoted.terminal(schema)
        plain = rewrite(
            schema, closed_objects=grammar.disable_additional_properties, lenient=lenient
        )
    except Unusable as error:
        owner = schema.get(SCHEMA_OWNER_KEYWORD)
        raise Unusable(f"in {owner}, {error}" if isinstance(owner, str) else str(error)) from None
    return f"%json {json.dumps(plain | {'x-guidance': options}, ensure_ascii=False)}"
