"""Translates GBNF, as llama.cpp and xgrammar read it, into llguidance's Lark.

GBNF has no lexer. llguidance has a greedy one that never backtracks, and is fast only where long
lexemes do the work. Each part of a grammar therefore becomes the longest lexeme that leaves its
language unchanged.
"""

import re
from collections.abc import Callable, Sequence

from stoker.structured_output.gbnf.lark import write_lark
from stoker.structured_output.gbnf.lexemes import mark_lexemes
from stoker.structured_output.gbnf.parser import Parser
from stoker.structured_output.gbnf.simplify import simplify
from stoker.structured_output.protocol import GrammarError

_FIRST_RULE = re.compile(r"(?:[\s\ufeff]|(?:#|//)[^\r\n]*+)*+[^\s:#]*+(?:\s|#[^\r\n]*+)*+::=")


def is_gbnf(text: str) -> bool:
    """Whether the first rule uses `::=`. Names and literals cannot tell GBNF from Lark."""
    return _FIRST_RULE.match(text) is not None


def gbnf_to_lark(
    text: str, tokenize: Callable[[bytes], list[int]], eos_token_ids: Sequence[int]
) -> str:
    """Return a Lark grammar with the same language. Raises `GrammarError` for invalid GBNF."""
    try:
        rules = Parser(text, tokenize, eos_token_ids).parse_rules()
        return write_lark(mark_lexemes(simplify(rules)))
    except RecursionError:
        raise GrammarError("it is nested too deeply") from None
