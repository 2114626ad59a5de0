"""Reads GBNF: llama.cpp's syntax, and what xgrammar adds to it apart from macros."""

import re
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from stoker.structured_output.code_points import inverse, merged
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
from stoker.structured_output.protocol import Unusable

MAX_COUNT = 2**31 - 1  # Of a repetition.

_SPACE = r"(?:[\s\ufeff]|\#[^\r\n]*+)*+"
_WORD = re.compile(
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
_MISTAKES = {
    '"': "a literal is not closed",
    "[": "a character class is not closed",
    "::=": "a rule must begin with a name, and can have no options",
    "{": "a count must be {m}, {m,} or {m,n}",
}


class _Word(NamedTuple):
    kind: str  # A group of _WORD.
    text: str
    position: int


class Parser:
    """A rule ends where the next begins, so line breaks are white space like any other."""

    def __init__(
        self, text: str, tokenize: Callable[[bytes], list[int]], end_ids: Sequence[int]
    ) -> None:
        self._text, self._tokenize, self._end_ids = text, tokenize, end_ids
        words = list(map(self._word, _WORD.finditer(text)))
        self._names = {word.text for word in words if word.kind == "head"}
        self._words = iter(words)
        self._next = next(self._words)

    def rules(self) -> Rules:
        """As in llama.cpp, the last of two rules with one name counts."""
        rules = {}
        while self._next.kind == "head":
            name = self._take().text
            rules[name] = self._alternatives()
            if self._next.text == "(=":  # A hint for xgrammar's cache, which rules out no text.
                self._group(self._take())
        if self._next.kind != "end":
            self._unexpected(self._next)
        if ROOT not in rules:
            raise Unusable(f"it is GBNF, and has no rule `{ROOT}`")
        return rules

    def _word(self, found: re.Match[str]) -> _Word:
        kind = found.lastgroup or "other"
        word = _Word(kind, found[kind], found.start(kind))
        if kind == "other":
            self._unexpected(word)
        return word

    def _take(self) -> _Word:
        word, self._next = self._next, next(self._words, self._next)
        return word

    def _alternatives(self) -> Node:
        options = [self._sequence()]
        while self._next.text == "|":
            self._take()
            options.append(self._sequence())
        return alternate(options)

    def _sequence(self) -> Node:
        items: list[Node] = []
        while True:
            kind, text, _ = self._next
            if kind == "literal":
                items.append(self._literal(self._take()))
            elif kind == "class":
                items.append(self._class(self._take()))
            elif kind == "name":
                items += self._references(self._take())
            elif kind == "token":
                items.append(self._token(self._take()))
            elif text == "(":
                items.append(self._group(self._take()))
            elif items and (kind == "count" or text in _QUANTIFIERS):
                items[-1] = repeat(items[-1], *self._bounds(self._take()))
            else:
                return concatenate(items)

    def _group(self, opening: _Word) -> Node:
        inner = self._alternatives()
        if self._take().text != ")":
            self._fail(opening, "a parenthesis is not closed")
        return inner

    def _bounds(self, word: _Word) -> tuple[int, int | None]:
        if word.kind != "count":
            return _QUANTIFIERS[word.text]
        parts = [part.strip() for part in word.text[1:-1].split(",")]
        if any(part and float(part) > MAX_COUNT for part in parts):
            self._fail(word, f"a count is above {MAX_COUNT:,}")
        least = int(float(parts[0]))
        most = None if parts[-1] in ("", "-1") else int(float(parts[-1]))
        if most is not None and most < least:
            self._fail(word, f"the count {{{least},{most}}} has its larger bound first")
        return least, most

    def _references(self, word: _Word) -> list[Node]:
        """To xgrammar a dot is part of a name, and to llama.cpp it is any character."""
        if word.text in self._names:
            return [Reference(word.text)]
        items: list[Node] = []
        for name in re.findall(r"\.|[^.]+", word.text):
            if name == ".":
                items.append(_char_class([], negated=True))
            elif name in self._names:
                items.append(Reference(name))
            elif name in _MACROS:
                self._fail(word, f"xgrammar's macro {name} is not supported")
            else:
                self._fail(word, f"the rule `{name[:40]}` is not defined")
        return items

    def _literal(self, word: _Word) -> Node:
        text = word.text[1:-1]
        if "\\" in text:
            text = _ESCAPES.sub(lambda found: chr(self._code_point(found[0], word)), text)
            try:  # Two surrogates are one character, as in JSON.
                text = text.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeDecodeError:
                return NOTHING
        return Literal(text) if text else EMPTY

    def _class(self, word: _Word) -> Node:
        members = word.text[1:-1]
        ranges = [
            (self._code_point(low, word), self._code_point(high or low, word))
            for low, high in _CLASS_MEMBER.findall(members.removeprefix("^"))
        ]
        return _char_class(ranges, negated=members.startswith("^"))

    def _code_point(self, spelling: str, word: _Word) -> int:
        if len(spelling) == 1:
            return ord(spelling)
        if len(spelling) > 2:
            value = int(spelling[2:], 16)
            if value > sys.maxunicode and word.kind == "literal":
                self._fail(word, f"{spelling} is not a character")
            return value
        letter = spelling[1]
        if letter.isalnum() and letter not in _CONTROLS:
            self._fail(word, f"{spelling} is not an escape of GBNF")
        return ord(_CONTROLS.get(letter, letter))

    def _token(self, word: _Word) -> Node:
        spelling = word.text.removeprefix("!")
        number = re.fullmatch(r"<\[([0-9]{1,9})\]>", spelling)
        ids = [int(number[1])] if number else self._tokenize(spelling.encode())
        if len(ids) != 1:
            self._fail(word, f"{spelling[:40]} is not one token of this model")
        if word.text.startswith("!"):
            return Token(tuple(sorted({*ids, *self._end_ids})), negated=True)
        return Token(tuple(ids), negated=False)

    def _unexpected(self, word: _Word) -> NoReturn:
        self._fail(word, _MISTAKES.get(word.text, f"{word.text[:40]!r} is not expected here"))

    def _fail(self, word: _Word, reason: str) -> NoReturn:
        line = self._text.count("\n", 0, word.position) + 1
        column = word.position - self._text.rfind("\n", 0, word.position)
        raise Unusable(f"in line {line}, column {column} of the GBNF, {reason}")


def _char_class(ranges: list[tuple[int, int]], negated: bool) -> Node:
    listed = merged((low, high) for low, high in ranges if low <= high)  # [z-a] has no character.
    kept = inverse(listed) if negated else listed
    return CharClass(kept) if kept else NOTHING
