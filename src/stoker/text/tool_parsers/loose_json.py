"""Reading JSON as models write it, and passing it on as valid JSON.

Valid JSON passes byte for byte. A slip is repaired only where it has one reading: a raw newline, a
lone backslash, a trailing comma, Python's quotes and constants, or brackets left open at the end.
"""

import json
import re
from collections.abc import Callable

from stoker.text.scanner import Reading, Scanner, Sink

MAX_DEPTH = 200  # Clients' parsers recurse.

_CLOSERS = {"{": "}", "[": "]"}
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_PLAIN = re.compile(r"""[^\\"'\x00-\x1f]*""")
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")
_HIGH_SURROGATES, _LOW_SURROGATES = range(0xD800, 0xDC00), range(0xDC00, 0xE000)
_JSON_SPACE = re.compile(r"[ \t\r\n]*")
_DRIVE = re.compile(r"([A-Za-z](:\\?)?)?")
_REPLACEMENT = r"\ufffd"


def read_value(text: Scanner, sink: Sink, at_end: Callable[[], Reading[bool]]) -> Reading[bool]:
    """Pass on one value, and say whether it was whole.

    Brackets that are open after a member are closed if `at_end` says that nothing can follow.
    """
    closers: list[str] = []
    while True:
        space = yield from text.word(_JSON_SPACE)
        sink(space if closers else "")
        if opener := (yield from text.take(*_CLOSERS)):
            closers.append(_CLOSERS[opener])
            sink(opener)
            separator = ""
            if len(closers) > MAX_DEPTH:
                return False
        elif (yield from _read_scalar(text, sink)):
            separator = ","
        else:
            return False

        while closers:
            space = yield from text.word(_JSON_SPACE)
            comma = (yield from text.take(",")) if separator else ""
            after = (yield from text.word(_JSON_SPACE)) if comma else ""
            if (yield from text.take(closers[-1])):
                sink(space + after + closers.pop())
                separator = ","
            elif comma == separator:
                sink(space + comma + after)
                break
            elif (yield from at_end()):
                sink("".join(reversed(closers)))
                return True
            else:
                return False
        if not closers:
            return True
        if closers[-1] == "}" and not (yield from _read_key(text, sink)):
            return False


def read_string(text: Scanner) -> Reading[str | None]:
    """The string that comes next, decoded."""
    pieces: list[str] = []
    yield from text.space()
    if (yield from _pass_string(text, pieces.append)):
        return str(json.loads("".join(pieces)))
    return None


def repair(source: str) -> str:
    """A complete text that is one value, as valid JSON. Raises ValueError if it is not."""
    text, pieces, whole = Scanner(), list[str](), False

    def at_end() -> Reading[bool]:
        return not (yield from text.peek())

    def read() -> Reading[None]:
        nonlocal whole
        whole = yield from read_value(text, pieces.append, at_end)
        yield from text.space()
        whole = whole and (yield from at_end())

    text.feed(source, last=True)
    next(read(), None)
    if not whole:
        raise ValueError("not a JSON value")
    return "".join(pieces)


def _read_key(text: Scanner, sink: Sink) -> Reading[bool]:
    if not (yield from _pass_string(text, sink)):
        return False
    space = yield from text.word(_JSON_SPACE)
    colon = yield from text.take(":")
    sink(space + colon)
    return bool(colon)


def _read_scalar(text: Scanner, sink: Sink) -> Reading[bool]:
    if (yield from text.peek()) in ('"', "'"):
        return (yield from _pass_string(text, sink))
    word = yield from text.word(_WORD)
    if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
        return False
    sink(_CONSTANTS.get(word, word))
    return True


def _pass_string(text: Scanner, sink: Sink) -> Reading[bool]:
    if not (quote := (yield from text.take('"', "'"))):
        return False
    sink('"')
    # Beside a lone backslash, \b and \f are not escapes either, nor are any in a Windows path.
    is_path = (yield from text.look(_DRIVE)).endswith("\\")
    doubtful = "bfnrt" if is_path else "bf"
    lone = escaped = False
    while True:
        yield from text.run(_PLAIN, sink)
        if not (character := (yield from text.peek())):
            return False
        yield from text.take(character)
        if character == quote:
            sink('"')
            return True
        is_doubtful = character == "\\" and bool((yield from text.sees(*doubtful)))
        if character != "\\" or (is_doubtful and lone):
            sink(json.dumps(character)[1:-1])
            continue
        escaped |= is_doubtful
        lone |= not (yield from _pass_escape(text, sink))
        if lone and escaped:  # That one has been passed on as a control character.
            return False


def _pass_escape(text: Scanner, sink: Sink) -> Reading[bool]:
    """What follows a backslash, and whether it is an escape.

    Half a surrogate pair, which many parsers refuse, is replaced.
    """
    high = ""
    while True:
        letter = yield from text.take(*"\"\\/bfnrtu'")
        digits = (yield from _read_hex(text)) if letter == "u" else ""
        code = int(digits, 16) if len(digits) == 4 else None
        if high and code is not None and code in _LOW_SURROGATES:
            sink(f"{high}\\u{digits}")
            return True
        sink(_REPLACEMENT if high else "")
        if code is None or code not in _HIGH_SURROGATES:
            sink(_escape(letter, digits, code))
            return code is not None or letter not in ("", "u")
        high = f"\\u{digits}"
        if not (yield from text.take("\\")):
            sink(_REPLACEMENT)
            return True


def _escape(letter: str, digits: str, code: int | None) -> str:
    if code is not None:
        return _REPLACEMENT if code in _LOW_SURROGATES else f"\\u{digits}"
    if letter == "'":
        return letter
    if letter in ("", "u"):  # The backslash stands for itself, as in \d or C:\users.
        return f"\\\\{letter}{digits}"
    return f"\\{letter}"


def _read_hex(text: Scanner) -> Reading[str]:
    digits = ""
    while len(digits) < 4 and (digit := (yield from text.peek())) in _HEX_DIGITS:
        digits += yield from text.take(digit)
    return digits
