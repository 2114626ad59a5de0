"""Streams the JSON that a model writes as valid JSON, and repairs its common mistakes.

Valid JSON passes byte for byte. A mistake is repaired only if it is unambiguous: a raw newline, a
lone backslash, a trailing comma, Python's quotes and constants, or brackets left open at the end.
"""

import json
import re
from collections.abc import Callable

from stoker.text.scanner import Parsing, Scanner, Sink

MAX_DEPTH = 200  # Deeper nesting could overflow the stack of a client's JSON parser.

_CLOSING_BRACKETS = {"{": "}", "[": "]"}
_WORD = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null"}
_CONSTANTS |= {"True": "true", "False": "false", "None": "null"}
_UNESCAPED = re.compile(r"""[^\\"'\x00-\x1f]*""")
_HEX_DIGITS = frozenset("0123456789abcdefABCDEF")
_HIGH_SURROGATES = range(0xD800, 0xDC00)
_LOW_SURROGATES = range(0xDC00, 0xE000)
_JSON_SPACE = re.compile(r"[ \t\r\n]*")
_DRIVE_PREFIX = re.compile(r"([A-Za-z](:\\?)?)?")
_REPLACEMENT = r"\ufffd"


def stream_json_value(
    scanner: Scanner, sink: Sink, is_at_end: Callable[[], Parsing[bool]]
) -> Parsing[bool]:
    """Stream one JSON value to `sink`, and return whether it was complete.

    Brackets still open after a member are closed if `is_at_end` says that nothing can follow.
    """
    closing_brackets: list[str] = []
    while True:
        space = yield from scanner.read_while(_JSON_SPACE)
        sink(space if closing_brackets else "")
        if bracket := (yield from scanner.read_tag(*_CLOSING_BRACKETS)):
            closing_brackets.append(_CLOSING_BRACKETS[bracket])
            sink(bracket)
            separator = ""
            if len(closing_brackets) > MAX_DEPTH:
                return False
        elif (yield from _stream_scalar(scanner, sink)):
            separator = ","
        else:
            return False

        while closing_brackets:
            space = yield from scanner.read_while(_JSON_SPACE)
            comma = (yield from scanner.read_tag(",")) if separator else ""
            after = (yield from scanner.read_while(_JSON_SPACE)) if comma else ""
            if (yield from scanner.read_tag(closing_brackets[-1])):
                sink(space + after + closing_brackets.pop())
                separator = ","
            elif comma == separator:
                sink(space + comma + after)
                break
            elif (yield from is_at_end()):
                sink("".join(reversed(closing_brackets)))
                return True
            else:
                return False
        if not closing_brackets:
            return True
        if closing_brackets[-1] == "}" and not (yield from _stream_key(scanner, sink)):
            return False


def read_json_string(scanner: Scanner) -> Parsing[str | None]:
    """Read the next string and return it decoded, or None if there is no complete string."""
    pieces: list[str] = []
    yield from scanner.read_space()
    if (yield from _stream_string(scanner, pieces.append)):
        return str(json.loads("".join(pieces)))
    return None


def repair_json(source: str) -> str:
    """Turn a text that is one value into valid JSON. Raises ValueError if that is not possible."""
    scanner = Scanner()
    pieces: list[str] = []
    is_complete = False

    def is_at_end() -> Parsing[bool]:
        return not (yield from scanner.peek())

    def read() -> Parsing[None]:
        nonlocal is_complete
        is_complete = yield from stream_json_value(scanner, pieces.append, is_at_end)
        yield from scanner.read_space()
        is_complete = is_complete and (yield from is_at_end())

    scanner.feed(source, is_last=True)
    next(read(), None)
    if not is_complete:
        raise ValueError("not a JSON value")
    return "".join(pieces)


def _stream_key(scanner: Scanner, sink: Sink) -> Parsing[bool]:
    """Stream an object's key and its colon. Returns whether both were there."""
    if not (yield from _stream_string(scanner, sink)):
        return False
    space = yield from scanner.read_while(_JSON_SPACE)
    colon = yield from scanner.read_tag(":")
    sink(space + colon)
    return bool(colon)


def _stream_scalar(scanner: Scanner, sink: Sink) -> Parsing[bool]:
    """Stream a string, number or constant. Returns whether there was one."""
    if (yield from scanner.peek()) in ('"', "'"):
        return (yield from _stream_string(scanner, sink))
    word = yield from scanner.read_while(_WORD)
    if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
        return False
    sink(_CONSTANTS.get(word, word))
    return True


def _stream_string(scanner: Scanner, sink: Sink) -> Parsing[bool]:
    """Stream a string in either kind of quotes as a JSON string. Returns whether it was valid."""
    if not (quote := (yield from scanner.read_tag('"', "'"))):
        return False
    sink('"')
    # A string with a lone backslash was written unescaped, so \b and \f in it are literal too
    # (as in LaTeX). In a Windows path, so are \n, \r and \t.
    is_path = (yield from scanner.peek_match(_DRIVE_PREFIX)).endswith("\\")
    ambiguous_letters = "bfnrt" if is_path else "bf"
    has_lone_backslash = has_ambiguous_escape = False
    while True:
        yield from scanner.stream_while(_UNESCAPED, sink)
        if not (character := (yield from scanner.peek())):
            return False
        yield from scanner.read_tag(character)
        if character == quote:
            sink('"')
            return True
        is_ambiguous = character == "\\" and bool((yield from scanner.peek_tag(*ambiguous_letters)))
        if character != "\\" or (is_ambiguous and has_lone_backslash):
            sink(json.dumps(character)[1:-1])
            continue
        if is_ambiguous:
            has_ambiguous_escape = True
        if not (yield from _stream_escape(scanner, sink)):
            has_lone_backslash = True
        if (
            has_lone_backslash and has_ambiguous_escape
        ):  # A literal backslash has already been streamed as an escape.
            return False


def _stream_escape(scanner: Scanner, sink: Sink) -> Parsing[bool]:
    """Stream what follows a backslash, and return whether it is an escape sequence.

    Half a surrogate pair, which many parsers refuse, becomes U+FFFD.
    """
    high_surrogate = ""
    while True:
        letter = yield from scanner.read_tag(*"\"\\/bfnrtu'")
        digits = (yield from _read_hex(scanner)) if letter == "u" else ""
        code = int(digits, 16) if len(digits) == 4 else None
        if high_surrogate and code is not None and code in _LOW_SURROGATES:
            sink(f"{high_surrogate}\\u{digits}")
            return True
        sink(_REPLACEMENT if high_surrogate else "")
        if code is None or code not in _HIGH_SURROGATES:
            sink(_format_escape(letter, digits, code))
            return code is not None or letter not in ("", "u")
        high_surrogate = f"\\u{digits}"
        if not (yield from scanner.read_tag("\\")):
            sink(_REPLACEMENT)
            return True


def _format_escape(letter: str, digits: str, code: int | None) -> str:
    """The JSON for a backslash and what follows it."""
    if code is not None:
        return _REPLACEMENT if code in _LOW_SURROGATES else f"\\u{digits}"
    if letter == "'":
        return letter
    if letter in ("", "u"):  # The backslash stands for itself, as in \d or C:\users.
        return f"\\\\{letter}{digits}"
    return f"\\{letter}"


def _read_hex(scanner: Scanner) -> Parsing[str]:
    """Read up to four hexadecimal digits."""
    digits = ""
    while len(digits) < 4 and (digit := (yield from scanner.peek())) in _HEX_DIGITS:
        digits += yield from scanner.read_tag(digit)
    return digits
