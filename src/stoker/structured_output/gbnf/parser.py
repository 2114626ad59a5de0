"""Parses GBNF: llama.cpp's syntax, and xgrammar's extensions except for macros."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from stoker.structured_output.code_points import complement, merge_ranges
from stoker.structured_output.gbnf.nodes import (
    EMPTY,
    NOTHING,
    ROOT,
    CharClass,
    Literal,
    Node,
    Reference,
    Rules,
    Token,
    alternate,
    concatenate,
    repeat,
)
from stoker.structured_output.protocol import GrammarError

MAX_REPETITIONS = 2**31 - 1

_SPACE = r"(?:[\s\ufeff]|\#[^\r\n]*+)*+"
_LEX_TOKEN = re.compile(
    rf"""{_SPACE}(?:
      (?P<literal>"(?:[^"\\]|\\.)*+")
    | (?P<head>[\w.-]++){_SPACE}::=
    | (?P<name>[\w.-]++)
    | (?P<class>\[(?:[^\]\\]|\\.)*+\])
    | (?P<count>\{{\s*+[0-9]++\s*+(?:,\s*+(?:[0-9]++|-1)?\s*+)?\}})
    | (?P<token>!?<[^>]++>)
    | (?P<sign>\(=|[()|*+?])
    | (?P<end>\Z)
    | (?P<other>::=|.)
    )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = r"\\(?:x[0-9a-fA-F]{1,2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)"
_ESCAPES = re.compile(_ESCAPE, re.DOTALL)
_CLASS_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_CONTROLS = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_MACROS = ("ExcludeToken", "Regex", "Substring", "TagDispatch", "Token", "TokenTagDispatch")
_SYNTAX_ERRORS = {
    '"': "a literal is not closed",
    "[": "a character class is not closed",
    "::=": "a rule must begin with a name, and can have no options",
    "{": "a count must be {m}, {m,} or {m,n}",
}


class _LexToken(NamedTuple):
    """A lexical token of the GBNF source."""

    kind: str  # The name of a group in _LEX_TOKEN.
    text: str
    position: int


class Parser:
    """A recursive descent parser for GBNF.

    A rule ends where the next one begins, so line breaks are ordinary whitespace.
    """

    def __init__(
        self, text: str, tokenize: Callable[[bytes], list[int]], eos_token_ids: Sequence[int]
    ) -> None:
        self._text = text
        self._tokenize = tokenize
        self._eos_token_ids = eos_token_ids
        tokens = list(map(self._lex, _LEX_TOKEN.finditer(text)))
        self._names = {token.text for token in tokens if token.kind == "head"}
        self._tokens = iter(tokens)
        self._next = next(self._tokens)

    def parse_rules(self) -> Rules:
        """Parse the whole grammar. As in llama.cpp, the last of two rules with one name wins."""
        rules = {}
        while self._next.kind == "head":
            name = self._advance().text
            rules[name] = self._parse_alternatives()
            # A lookahead hint for xgrammar's cache. It excludes no text.
            if self._next.text == "(=":
                self._parse_group(self._advance())
        if self._next.kind != "end":
            self._fail_unexpected(self._next)
        if ROOT not in rules:
            raise GrammarError(f"it is GBNF, and has no rule `{ROOT}`")
        return rules

    def _lex(self, found: re.Match[str]) -> _LexToken:
        kind = found.lastgroup or "other"
        token = _LexToken(kind, found[kind], found.start(kind))
        if kind == "other":
            self._fail_unexpected(token)
        return token

    def _advance(self) -> _LexToken:
        token = self._next
        self._next = next(self._tokens, self._next)
        return token

    def _parse_alternatives(self) -> Node:
        options = [self._parse_sequence()]
        while self._next.text == "|":
            self._advance()
            options.append(self._parse_sequence())
        return alternate(options)

    def _parse_sequence(self) -> Node:
        items: list[Node] = []
        while True:
            kind, text, _ = self._next
            if kind == "literal":
                items.append(self._parse_literal(self._advance()))
            elif kind == "class":
                items.append(self._parse_class(self._advance()))
            elif kind == "name":
                items += self._parse_references(self._advance())
            elif kind == "token":
                items.append(self._parse_model_token(self._advance()))
            elif text == "(":
                items.append(self._parse_group(self._advance()))
            elif items and (kind == "count" or text in _QUANTIFIERS):
                items[-1] = repeat(items[-1], *self._parse_bounds(self._advance()))
            else:
                return concatenate(items)

    def _parse_group(self, open_paren: _LexToken) -> Node:
        inner = self._parse_alternatives()
        if self._advance().text != ")":
            self._fail(open_paren, "a parenthesis is not closed")
        return inner

    def _parse_bounds(self, token: _LexToken) -> tuple[int, int | None]:
        if token.kind != "count":
            return _QUANTIFIERS[token.text]
        parts = [part.strip() for part in token.text[1:-1].split(",")]
        if any(part and float(part) > MAX_REPETITIONS for part in parts):
            self._fail(token, f"a count is above {MAX_REPETITIONS:,}")
        min_count = int(float(parts[0]))
        max_count = None if parts[-1] in ("", "-1") else int(float(parts[-1]))
        if max_count is not None and max_count < min_count:
            self._fail(token, f"the count {{{min_count},{max_count}}} has its larger bound first")
        return min_count, max_count

    def _parse_references(self, token: _LexToken) -> list[Node]:
        """Parse a name. A dot is part of a name in xgrammar, and any character in llama.cpp."""
        if token.text in self._names:
            return [Reference(token.text)]
        items: list[Node] = []
        for name in re.findall(r"\.|[^.]+", token.text):
            if name == ".":
                items.append(_char_class([], negated=True))
            elif name in self._names:
                items.append(Reference(name))
            elif name in _MACROS:
                self._fail(token, f"xgrammar's macro {name} is not supported")
            else:
                self._fail(token, f"the rule `{name[:40]}` is not defined")
        return items

    def _parse_literal(self, token: _LexToken) -> Node:
        text = token.text[1:-1]
        if "\\" in text:
            text = _ESCAPES.sub(lambda found: chr(self._parse_code_point(found[0], token)), text)
            try:  # Two surrogates are one character, as in JSON.
                text = text.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeDecodeError:
                return NOTHING
        return Literal(text) if text else EMPTY

    def _parse_class(self, token: _LexToken) -> Node:
        members = token.text[1:-1]
        ranges = [
            (self._parse_code_point(low, token), self._parse_code_point(high or low, token))
            for low, high in _CLASS_MEMBER.findall(members.removeprefix("^"))
        ]
        return _char_class(ranges, negated=members.startswith("^"))

    def _parse_code_point(self, source: str, token: _LexToken) -> int:
        """Return the code point of a character or an escape sequence."""
        if len(source) == 1:
            return ord(source)
        if len(source) > 2:
            value = int(source[2:], 16)
            if value > sys.maxunicode and token.kind == "literal":
                self._fail(token, f"{source} is not a character")
            return value
        letter = source[1]
        if letter.isalnum() and letter not in _CONTROLS:
            self._fail(token, f"{source} is not an escape of GBNF")
        return ord(_CONTROLS.get(letter, letter))

    def _parse_model_token(self, token: _LexToken) -> Node:
        """Parse `<text>` or `<[id]>`. With `!`, it matches any other token except EOS."""
        source = token.text.removeprefix("!")
        number = re.fullmatch(r"<\[([0-9]{1,9})\]>", source)
        ids = [int(number[1])] if number else self._tokenize(source.encode())
        if len(ids) != 1:
            self._fail(token, f"{source[:40]} is not one token of this model")
        if token.text.startswith("!"):
            return Token(tuple(sorted({*ids, *self._eos_token_ids})), negated=True)
        return Token(tuple(ids), negated=False)

    def _fail_unexpected(self, token: _LexToken) -> NoReturn:
        self._fail(
            token, _SYNTAX_ERRORS.get(token.text, f"{token.text[:40]!r} is not expected here")
        )

    def _fail(self, token: _LexToken, reason: str) -> NoReturn:
        line = self._text.count("\n", 0, token.position) + 1
        column = token.position - self._text.rfind("\n", 0, token.position)
        raise GrammarError(f"in line {line}, column {column} of the GBNF, {reason}")


def _char_class(ranges: list[tuple[int, int]], negated: bool) -> Node:
    listed = merge_ranges(
        (low, high) for low, high in ranges if low <= high
    )  # [z-a] has no character.
    kept = complement(listed) if negated else listed
    return CharClass(kept) if kept else NOTHING
