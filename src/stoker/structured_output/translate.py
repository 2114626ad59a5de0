"""Translates a client's JSON schema, regex, choices or Lark grammar into llguidance's Lark."""

import json
import re
from collections.abc import Iterator

import llguidance

from stoker.ipc.engine_messages import SCHEMA_OWNER_KEYWORD, UNQUOTED_KEYWORD, Grammar
from stoker.structured_output.protocol import GrammarError
from stoker.structured_output.schema import unquoted
from stoker.structured_output.schema.null_keywords import remove_null_keywords
from stoker.structured_output.schema.rewrite import rewrite
from stoker.text.lark_literals import literal

_LARK_TOKEN = re.compile(r'%json\s*|"(?:\\.|[^"\\\n])*"|(?://|#).*|/(?:\\.|[^/\\])+/|<[^<>\s]+>')


def to_lark(grammar: Grammar) -> str:
    """Return the Lark source for any grammar that is not GBNF. Raises `GrammarError`."""
    try:
        if grammar.kind == "json":
            schema = json.loads(grammar.text.removeprefix("\ufeff"))
            return f"start: {_schema_to_lark(schema, grammar)}"
        if grammar.kind == "regex":
            return f"start: {_regex_to_lark(grammar.text)}"
        if grammar.kind == "choice":
            return f"start: CHOICE\nCHOICE: {' | '.join(map(literal, json.loads(grammar.text)))}"
        return "".join(_rewrite_embedded_schemas(grammar.text.removeprefix("\ufeff"), grammar))
    except json.JSONDecodeError as error:
        raise GrammarError(f"the schema is not JSON: {error}") from None
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None


def _regex_to_lark(pattern: str) -> str:
    # Make \d match ASCII digits only, since clients parse such text as numbers.
    return f"/{llguidance.regex_to_lark(pattern, 'd')}/" if pattern else '""'


def _rewrite_embedded_schemas(lark: str, grammar: Grammar) -> Iterator[str]:
    """Yield a Lark grammar in pieces, with each `%json` schema rewritten like a standalone one."""
    num_copied = position = 0
    while found := _LARK_TOKEN.search(lark, position):
        position = found.end()
        if found[0].startswith("%json"):
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            yield lark[num_copied : found.start()] + _schema_to_lark(schema, grammar)
            num_copied = position
    yield lark[num_copied:]


def _schema_to_lark(schema: object, grammar: Grammar) -> str:
    """Return the Lark expression for one JSON schema, with the request's whitespace options."""
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise GrammarError("a schema must be a JSON object")
    remove_null_keywords(schema)
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict):
        raise GrammarError("at #/x-guidance, the value must be an object")
    if not options.keys() & {"whitespace_pattern", "whitespace_flexible"}:
        pattern = grammar.whitespace_pattern
        if pattern:
            options["whitespace_pattern"] = pattern
        else:
            options["whitespace_flexible"] = False
    lenient = options.get("lenient") is True
    try:
        if schema.get(UNQUOTED_KEYWORD):
            return unquoted.to_lark_terminal(schema)
        rewritten = rewrite(
            schema,
            disable_additional_properties=grammar.disable_additional_properties,
            lenient=lenient,
        )
    except GrammarError as error:
        owner = schema.get(SCHEMA_OWNER_KEYWORD)
        raise GrammarError(
            f"in {owner}, {error}" if isinstance(owner, str) else str(error)
        ) from None
    return f"%json {json.dumps(rewritten | {'x-guidance': options}, ensure_ascii=False)}"
