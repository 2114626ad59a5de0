"""From GBNF, as llama.cpp and xgrammar read it, to llguidance's Lark.

GBNF has no lexer. llguidance has a greedy one that never backtracks, and is fast only where long
lexemes do the work. So each part of a grammar becomes as long a lexeme as keeps its language.
"""

import re
from collections.abc import Callable, Sequence

from stoker.structured_output.gbnf.lark import write_lark
from stoker.structured_output.gbnf.lexemes import mark_lexemes
from stoker.structured_output.gbnf.parser import Parser
from stoker.structured_output.gbnf.simplify import simplify
from stoker.structured_output.protocol import Unusable

_FIRST_RULE = re.compile(r"(?:[\s\ufeff]|(?:#|//)[^\r\n]*+)*+[^\s:#]*+(?:\s|#[^\r\n]*+)*+::=")


def is_gbnf(text: str) -> bool:
    """By how its first rule is written, since either syntax allows any name and any literal."""
    return _FIRST_RULE.match(text) is not None


def gbnf_to_lark(text: str, tokenize: Callable[[bytes], list[int]], end_ids: Sequence[int]) -> str:
    try:
        rules = Parser(text, tokenize, end_ids).rules()
        return write_lark(mark_lexemes(simplify(rules)))
    except RecursionError:
        raise Unusable("it is nested too deeply") from None
