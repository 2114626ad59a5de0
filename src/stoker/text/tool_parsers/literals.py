"""Reads a value that ends by its own brackets or quotes: JSON, Python or a dialect of JSON."""

import re

from stoker.text.scanner import Parsing, Scanner
from stoker.text.tool_parsers.json_repair import MAX_DEPTH
from stoker.text.tool_parsers.tool import to_json

_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^\n:,{}"'<]*""")


def read_literal(scanner: Scanner, quotes: tuple[str, str] | None) -> Parsing[str | None]:
    """Read one value, and return it as a JSON or Python literal. None if it is malformed.

    `quotes` are two more tags that may surround a string. Keys need no quotes.
    """
    pieces: list[str] = []
    brackets: list[str] = []
    while True:
        yield from scanner.read_space()
        is_at_key = brackets[-1:] == ["{"] and pieces[-1] in ("{", ",")
        if quotes and (yield from scanner.read_tag(quotes[0])):
            text: list[str] = []
            if not (yield from scanner.stream_until((quotes[1],), text.append)):
                return None
            pieces.append(to_json("".join(text)))
        elif (yield from scanner.peek_tag('"', "'")):
            if not (yield from scanner.stream_python_string(pieces.append)):
                return None
        elif is_at_key and (key := (yield from scanner.read_while(_BARE_KEY))):
            pieces.append(to_json(key.strip()))
        elif bracket := (yield from scanner.read_tag("{", "[", "(")):
            brackets.append(bracket)
            pieces.append(bracket)
        elif brackets and (mark := (yield from scanner.read_tag("}", "]", ")", ",", ":"))):
            pieces.append(mark)
            if mark in "}])":
                brackets.pop()
        elif word := (yield from scanner.read_while(_WORD)):
            pieces.append(word + " ")
        else:
            return None
        if not brackets:
            return "".join(pieces).strip()
        if len(brackets) > MAX_DEPTH:
            return None
