"""Parses a schema's regular expressions, which may be written for JavaScript, Python or Rust.

`jsonschema` uses Python's `re`, so `re`'s interpretation is used wherever it has one. A pattern is
translated only if `re` rejects it, or would mistake a POSIX class for a list of characters.
"""

import re
import sys
import warnings
from array import array
from contextlib import suppress
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex

_ESCAPE = re.compile(
    r"\\(?:[pP]\{[^}]*\}|[pP][A-Z]|[ux]\{[0-9a-fA-F]+\}|c[A-Za-z]|k<\w+>"
    r"|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)",
    re.DOTALL,
)
_PROPERTY = re.compile(r"\\[pP][{A-Z]")
_NAMED_GROUP = re.compile(r"\(\?<(?![=!])")
_GLOBAL_FLAGS = re.compile(r"\(\?[imsx]+\)")
_POSIX_RANGES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "ascii": r"\x00-\x7f",
    "blank": r"\t\x20",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": r"\x21-\x7e",
    "lower": "a-z",
    "print": r"\x20-\x7e",
    "punct": r"\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e",
    "space": r"\t-\r\x20",
    "upper": "A-Z",
    "word": "0-9A-Z_a-z",
    "xdigit": "0-9A-Fa-f",
}
_POSIX_CLASS = re.compile(rf"\[:({'|'.join(_POSIX_RANGES)}):\]")
_CLASS_ESCAPES = ("\\d", "\\D", "\\s", "\\S", "\\w", "\\W", "\\p", "\\P")

# Warnings such as "Possible nested set" only concern what a later Python may do.
warnings.filterwarnings("ignore", "Possible (nested )?set", FutureWarning)


@lru_cache(4096)
def to_python_syntax(pattern: str) -> str:
    """Return the pattern in the syntax of `re`. Raises `re.error` if there is no such form."""
    return _translate_and_parse(pattern)[0]


def parse(pattern: str) -> Any:
    """Return the pattern's syntax tree, as `re`'s parser builds it."""
    return _translate_and_parse(pattern)[1]


def search(pattern: str, text: str) -> bool:
    """Whether the pattern matches anywhere in the text, as JSON Schema defines matching."""
    return _compile(pattern).search(text) is not None


@lru_cache(1024)
def _compile(pattern: str) -> Any:
    # Expanded for `re`, one Unicode property would use up a validation's whole CPU limit.
    if _PROPERTY.search(pattern):
        return regex.compile(_translate(pattern, keep_properties=True))
    try:
        return re.compile(to_python_syntax(pattern))
    except re.error:  # A lookbehind of varying length.
        return regex.compile(to_python_syntax(pattern))


def _translate_and_parse(pattern: str) -> tuple[str, Any]:
    if not _POSIX_CLASS.search(pattern):
        with suppress(re.error):
            return pattern, _parse(pattern)
    translated = _translate(pattern)
    return translated, _parse(translated)


def _parse(pattern: str) -> Any:
    try:
        return _parser.parse(pattern)
    except (OverflowError, ValueError) as error:
        raise re.error(str(error)) from None


def _translate(pattern: str, keep_properties: bool = False) -> str:
    """Rewrite JavaScript and Rust syntax for `re`. `keep_properties` keeps Unicode properties."""
    pieces: list[str] = []
    position = 0
    in_class = False
    global_flags: list[str] = []
    after_class_escape = False
    while position < len(pattern):
        escape = _ESCAPE.match(pattern, position)
        source = translated = escape[0] if escape else pattern[position]
        if escape:
            is_kept = keep_properties and _PROPERTY.match(source)
            translated = source if is_kept else _translate_escape(source, in_class)
        elif in_class and (posix := _POSIX_CLASS.match(pattern, position)):
            source, translated = posix[0], _POSIX_RANGES[posix[1]]
        elif in_class:
            in_class = source != "]"
            if source == "-" and (
                after_class_escape or pattern.startswith(_CLASS_ESCAPES, position + 1)
            ):
                translated = r"\-"
        elif pattern.startswith("[^]", position):
            source, translated = "[^]", r"[\s\S]"
        elif pattern.startswith("[]", position):
            source, translated = "[]", r"[^\s\S]"
        elif _NAMED_GROUP.match(pattern, position):
            source, translated = "(?<", "(?P<"
        elif flags := _GLOBAL_FLAGS.match(pattern, position):  # `re` takes them only at the start.
            source, translated = flags[0], ""
            global_flags.append(source)
        else:
            in_class = source == "["
        after_class_escape = source.startswith(_CLASS_ESCAPES)
        pieces.append(translated)
        position += len(source)
    return "".join(global_flags + pieces)


def _translate_escape(escape: str, in_class: bool) -> str:
    letter, argument = escape[1], escape[2:]
    if letter in "pP" and argument:
        ranges = _expand_unicode_property(escape)
        return ranges if in_class else f"[{ranges}]"
    if letter in "ux" and argument.startswith("{"):
        return f"\\U{int(argument[1:-1], 16):08x}"
    if letter == "c" and argument:
        return f"\\x{ord(argument) % 32:02x}"
    if letter == "k" and argument:
        return f"(?P={argument[1:-1]})"
    if letter == "z" and not in_class:
        return r"\Z"
    known = "abdfnrstvwDSW" if in_class else "abdfnrstvwABDSWZ"
    if letter.isascii() and letter.isalpha() and not argument and letter not in known:
        return letter  # As in JavaScript.
    return escape


@lru_cache(64)
def _expand_unicode_property(escape: str) -> str:
    """Return a Unicode property's ranges, as the contents of a character class."""
    try:
        runs = regex.finditer(f"{escape}+", _all_characters())
    except regex.error:
        raise re.error(f"unknown property {escape}") from None
    return "".join(f"\\U{run.start():08x}-\\U{run.end() - 1:08x}" for run in runs)


@cache
def _all_characters() -> str:
    points = array("I", range(sys.maxunicode + 1))
    return points.tobytes().decode(f"utf-32-{sys.byteorder[0]}e", "surrogatepass")
