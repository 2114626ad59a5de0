"""Converts a schema's `pattern` into plain regexes over the whole string, for llguidance."""

import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct

from stoker.structured_output.code_points import ALL_CODE_POINTS, Ranges, complement, merge_ranges
from stoker.structured_output.schema import regex_dialect


class Characters(Struct, frozen=True):
    """Any one character of a set."""

    ranges: Ranges


class Concatenation(Struct, frozen=True):
    """All of its items, in order."""

    items: tuple["Regex", ...]


class Alternation(Struct, frozen=True):
    """Any one of its options."""

    options: tuple["Regex", ...]


class Repetition(Struct, frozen=True):
    """An item repeated `low` to `high` times. A `high` of None means no limit."""

    item: "Regex"
    low: int
    high: int | None


Regex = Characters | Concatenation | Alternation | Repetition


class Pattern(NamedTuple):
    """A converted `pattern`. Its strings match all of `required` and none of `forbidden`."""

    required: tuple[Regex, ...]
    forbidden: tuple[Regex, ...]
    is_exact: bool  # Whether the converse holds too.

    @property
    def is_plain(self) -> bool:
        """Whether a single regex is equivalent to the pattern."""
        return self.is_exact and len(self.required) == 1 and not self.forbidden


ANY_CHARACTER = Characters(ALL_CODE_POINTS)
ANY_TEXT = Repetition(ANY_CHARACTER, 0, None)
EMPTY = Concatenation(())
NOTHING = Characters(())

# As in JavaScript, digits and words are ASCII.
_DIGITS: Ranges = ((0x30, 0x39),)
_WORD: Ranges = ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))
_SPACE: Ranges = (
    *((0x09, 0x0D), (0x1C, 0x20), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680)),
    *((0x2000, 0x200A), (0x2028, 0x2029), (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000)),
)
_CATEGORIES = {"DIGIT": _DIGITS, "WORD": _WORD, "SPACE": _SPACE}
_START_ANCHORS = ("AT_BEGINNING", "AT_BEGINNING_STRING")
_END_ANCHORS = ("AT_END", "AT_END_STRING")
_LAST_CASED = 0x2000  # Letters up to here are matched in both cases under (?i).


@lru_cache(4096)
def read(pattern: str) -> Pattern:
    """Convert a pattern. Raises `re.error` if it is invalid.

    Lookaheads at the start are kept. Other lookarounds and backreferences match anything.
    """
    parsed = regex_dialect.parse(pattern)
    converter = _Converter()
    flags = parsed.state.flags
    items = list(parsed)
    num_leading = 0
    while num_leading < len(items) and (
        _is_anchor(items[num_leading], _START_ANCHORS) or _is_lookahead(items[num_leading])
    ):
        num_leading += 1
    required, forbidden = [], []
    if (
        any(_is_anchor(item, _START_ANCHORS) for item in items[:num_leading])
        and not flags & re.MULTILINE
    ):
        for operator, (_, inner) in filter(_is_lookahead, items[:num_leading]):
            inner_converter = _Converter()
            lookahead = inner_converter.convert_sequence(
                list(inner), flags, start=EMPTY, end=ANY_TEXT
            )
            if not inner_converter.is_exact:
                converter.is_exact = False
            if operator.name == "ASSERT":
                required.append(lookahead)
            elif inner_converter.is_exact:
                forbidden.append(lookahead)
        items = [item for item in items[:num_leading] if not _is_lookahead(item)] + items[
            num_leading:
        ]
    whole = converter.convert_sequence(items, flags, start=ANY_TEXT, end=ANY_TEXT)
    return Pattern((whole, *required), tuple(forbidden), converter.is_exact)


class _Converter:
    """Converts `re`'s syntax tree to a `Regex`, and notes whether the result is exact.

    `start` and `end` match the text around a part at an edge of the pattern, unless an anchor
    removes them. They are None for a part in the middle.
    """

    def __init__(self) -> None:
        self.is_exact = True

    def convert_sequence(
        self, items: list[Any], flags: int, start: Regex | None = None, end: Regex | None = None
    ) -> Regex:
        if not flags & re.MULTILINE:
            while start is not None and items and _is_anchor(items[0], _START_ANCHORS):
                items = items[1:]
                start = EMPTY
            while end is not None and items and _is_anchor(items[-1], _END_ANCHORS):
                items = items[:-1]
                end = EMPTY
        if not items:
            return concatenation([start or EMPTY, end or EMPTY])
        last = len(items) - 1
        return concatenation(
            self._convert_item(
                item, flags, start if index == 0 else None, end if index == last else None
            )
            for index, item in enumerate(items)
        )

    def _convert_item(self, item: Any, flags: int, start: Regex | None, end: Regex | None) -> Regex:
        operator, argument = item[0].name, item[1]
        if operator == "SUBPATTERN":
            _, added, removed, inner = argument
            return self.convert_sequence(list(inner), (flags | added) & ~removed, start, end)
        if operator == "BRANCH":
            return alternation(
                self.convert_sequence(list(each), flags, start, end) for each in argument[1]
            )
        return concatenation(
            [start or EMPTY, self._convert_atom(operator, argument, flags), end or EMPTY]
        )

    def _convert_atom(self, operator: str, argument: Any, flags: int) -> Regex:
        if operator in ("LITERAL", "NOT_LITERAL"):
            ranges = _apply_case_flag([(argument, argument)], flags)
            return Characters(ranges if operator == "LITERAL" else complement(ranges))
        if operator == "ANY":
            return ANY_CHARACTER if flags & re.DOTALL else Characters(complement(((10, 10),)))
        if operator == "IN":
            return Characters(_character_class(argument, flags))
        if operator.endswith("_REPEAT"):
            low, high, inner = argument
            if operator == "POSSESSIVE_REPEAT":
                self.is_exact = False
            item = self.convert_sequence(list(inner), flags)
            if item == NOTHING:
                return NOTHING if low else EMPTY
            return Repetition(item, low, None if str(high) == "MAXREPEAT" else high)
        self.is_exact = False
        if operator == "ATOMIC_GROUP":
            return self.convert_sequence(list(argument), flags)
        return ANY_TEXT if operator.startswith("GROUPREF") else EMPTY


def _is_anchor(item: Any, anchors: tuple[str, ...]) -> bool:
    return item[0].name == "AT" and item[1].name in anchors


def _is_lookahead(item: Any) -> bool:
    return item[0].name in ("ASSERT", "ASSERT_NOT") and item[1][0] == 1


def _character_class(members: list[Any], flags: int) -> Ranges:
    ranges: list[tuple[int, int]] = []
    negated = False
    for operator, argument in members:
        if operator.name == "NEGATE":
            negated = True
        elif operator.name == "CATEGORY":
            category = _CATEGORIES[argument.name.rpartition("_")[2]]
            ranges += complement(category) if "_NOT_" in argument.name else category
        else:
            ranges += _apply_case_flag(
                [argument if operator.name == "RANGE" else (argument, argument)], flags
            )
    return complement(merge_ranges(ranges)) if negated else merge_ranges(ranges)


def _apply_case_flag(ranges: list[tuple[int, int]], flags: int) -> Ranges:
    """Merge ranges, and add the other case of each letter under IGNORECASE."""
    if flags & re.IGNORECASE:
        points = (p for low, high in ranges for p in range(low, min(high, _LAST_CASED) + 1))
        others = [chr(point).swapcase() for point in points]
        ranges = ranges + [(ord(other), ord(other)) for other in others if len(other) == 1]
    return merge_ranges(ranges)


def concatenation(items: Iterable[Regex]) -> Regex:
    flat: list[Regex] = []
    for item in items:
        flat += item.items if isinstance(item, Concatenation) else [item]
    if NOTHING in flat:
        return NOTHING
    return flat[0] if len(flat) == 1 else Concatenation(tuple(flat))


def alternation(options: Iterable[Regex]) -> Regex:
    possible = tuple(option for option in options if option != NOTHING)
    if not possible:
        return NOTHING
    return possible[0] if len(possible) == 1 else Alternation(possible)


def literal(text: str) -> Regex:
    return concatenation(Characters(merge_ranges([(ord(each), ord(each))])) for each in text)


def write(regex: Regex) -> str:
    """Write a regex in syntax that Rust and Python read alike, with no `|` outside a group."""
    if isinstance(regex, Characters):
        return write_class(regex.ranges)
    if isinstance(regex, Concatenation):
        return "".join(map(write, regex.items))
    if isinstance(regex, Alternation):
        return f"(?:{'|'.join(map(write, regex.options))})"
    item = write(regex.item) if isinstance(regex.item, Characters) else f"(?:{write(regex.item)})"
    return f"{item}{{{regex.low},{'' if regex.high is None else regex.high}}}"


@lru_cache(1024)
def write_class(ranges: Ranges) -> str:
    if ranges == ALL_CODE_POINTS:
        return "(?s:.)"
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _write_character(ranges[0][0])
    negated = not ranges or ranges[-1][1] == sys.maxunicode
    members = (
        _write_character(low)
        if low == high
        else f"{_write_character(low)}-{_write_character(high)}"
        for low, high in (complement(ranges) if negated else ranges)
    )
    caret = "^" if negated else ""
    return f"[{caret}{''.join(members)}]"


def _write_character(point: int) -> str:
    if point < 0x80:
        return chr(point) if chr(point).isalnum() else f"\\x{point:02x}"
    return f"\\u{point:04x}" if point < 0x10000 else f"\\U{point:08x}"
