"""A schema's pattern as plain regular expressions over the whole string, which llguidance takes."""

import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from msgspec import Struct

from stoker.structured_output.code_points import ALL, Ranges, inverse, merged
from stoker.structured_output.schema import dialect


class Characters(Struct, frozen=True):
    ranges: Ranges


class Concatenation(Struct, frozen=True):
    items: tuple["Regex", ...]


class Alternation(Struct, frozen=True):
    options: tuple["Regex", ...]


class Repetition(Struct, frozen=True):
    item: "Regex"
    low: int
    high: int | None


Regex = Characters | Concatenation | Alternation | Repetition


class Pattern(NamedTuple):
    """A string that has the pattern matches all of `required` and none of `forbidden`."""

    required: tuple[Regex, ...]
    forbidden: tuple[Regex, ...]
    exact: bool  # Whether the converse holds too.

    @property
    def plain(self) -> bool:
        """Whether one regular expression says all of it."""
        return self.exact and len(self.required) == 1 and not self.forbidden


ANY_CHARACTER = Characters(ALL)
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
_STARTS = ("AT_BEGINNING", "AT_BEGINNING_STRING")
_ENDS = ("AT_END", "AT_END_STRING")
_LAST_CASED = 0x2000  # Letters up to here are matched in both cases under (?i).


@lru_cache(4096)
def read(pattern: str) -> Pattern:
    """Lookaheads at the start are kept. Other lookarounds and backreferences match anything."""
    parsed = dialect.parse(pattern)
    converter, flags, items = _Converter(), parsed.state.flags, list(parsed)
    leading = 0
    while leading < len(items) and (_is_at(items[leading], _STARTS) or _looks(items[leading])):
        leading += 1
    required, forbidden = [], []
    if any(_is_at(item, _STARTS) for item in items[:leading]) and not flags & re.MULTILINE:
        for operator, (_, inner) in filter(_looks, items[:leading]):
            own = _Converter()
            ahead = own.sequence(list(inner), flags, start=EMPTY, end=ANY_TEXT)
            converter.exact &= own.exact
            if operator.name == "ASSERT":
                required.append(ahead)
            elif own.exact:
                forbidden.append(ahead)
        items = [item for item in items[:leading] if not _looks(item)] + items[leading:]
    whole = converter.sequence(items, flags, start=ANY_TEXT, end=ANY_TEXT)
    return Pattern((whole, *required), tuple(forbidden), converter.exact)


class _Converter:
    """`start` and `end` are what may surround a part that is at an edge of the whole pattern.

    An anchor removes it. They are None for a part in the middle.
    """

    def __init__(self) -> None:
        self.exact = True

    def sequence(
        self, items: list[Any], flags: int, start: Regex | None = None, end: Regex | None = None
    ) -> Regex:
        if not flags & re.MULTILINE:
            while start is not None and items and _is_at(items[0], _STARTS):
                items, start = items[1:], EMPTY
            while end is not None and items and _is_at(items[-1], _ENDS):
                items, end = items[:-1], EMPTY
        if not items:
            return concatenation([start or EMPTY, end or EMPTY])
        last = len(items) - 1
        return concatenation(
            self._item(item, flags, start if at == 0 else None, end if at == last else None)
            for at, item in enumerate(items)
        )

    def _item(self, item: Any, flags: int, start: Regex | None, end: Regex | None) -> Regex:
        operator, argument = item[0].name, item[1]
        if operator == "SUBPATTERN":
            _, added, removed, inner = argument
            return self.sequence(list(inner), (flags | added) & ~removed, start, end)
        if operator == "BRANCH":
            return alternation(self.sequence(list(each), flags, start, end) for each in argument[1])
        return concatenation([start or EMPTY, self._atom(operator, argument, flags), end or EMPTY])

    def _atom(self, operator: str, argument: Any, flags: int) -> Regex:
        if operator in ("LITERAL", "NOT_LITERAL"):
            ranges = _cased([(argument, argument)], flags)
            return Characters(ranges if operator == "LITERAL" else inverse(ranges))
        if operator == "ANY":
            return ANY_CHARACTER if flags & re.DOTALL else Characters(inverse(((10, 10),)))
        if operator == "IN":
            return Characters(_character_class(argument, flags))
        if operator.endswith("_REPEAT"):
            low, high, inner = argument
            self.exact &= operator != "POSSESSIVE_REPEAT"
            item = self.sequence(list(inner), flags)
            if item == NOTHING:
                return NOTHING if low else EMPTY
            return Repetition(item, low, None if str(high) == "MAXREPEAT" else high)
        self.exact = False
        if operator == "ATOMIC_GROUP":
            return self.sequence(list(argument), flags)
        return ANY_TEXT if operator.startswith("GROUPREF") else EMPTY


def _is_at(item: Any, places: tuple[str, ...]) -> bool:
    return item[0].name == "AT" and item[1].name in places


def _looks(item: Any) -> bool:
    """Whether it is a lookahead."""
    return item[0].name in ("ASSERT", "ASSERT_NOT") and item[1][0] == 1


def _character_class(members: list[Any], flags: int) -> Ranges:
    ranges: list[tuple[int, int]] = []
    negated = False
    for operator, argument in members:
        if operator.name == "NEGATE":
            negated = True
        elif operator.name == "CATEGORY":
            category = _CATEGORIES[argument.name.rpartition("_")[2]]
            ranges += inverse(category) if "_NOT_" in argument.name else category
        else:
            ranges += _cased(
                [argument if operator.name == "RANGE" else (argument, argument)], flags
            )
    return inverse(merged(ranges)) if negated else merged(ranges)


def _cased(ranges: list[tuple[int, int]], flags: int) -> Ranges:
    if flags & re.IGNORECASE:
        points = (p for low, high in ranges for p in range(low, min(high, _LAST_CASED) + 1))
        others = [chr(point).swapcase() for point in points]
        ranges = ranges + [(ord(other), ord(other)) for other in others if len(other) == 1]
    return merged(ranges)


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
    return concatenation(Characters(merged([(ord(each), ord(each))])) for each in text)


def write(regex: Regex) -> str:
    """In syntax that Rust and Python read alike, and with no `|` outside a group."""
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
    if ranges == ALL:
        return "(?s:.)"
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _character(ranges[0][0])
    negated = not ranges or ranges[-1][1] == sys.maxunicode
    members = (
        _character(low) if low == high else f"{_character(low)}-{_character(high)}"
        for low, high in (inverse(ranges) if negated else ranges)
    )
    return f"[{'^' * negated}{''.join(members)}]"


def _character(point: int) -> str:
    if point < 0x80:
        return chr(point) if chr(point).isalnum() else f"\\x{point:02x}"
    return f"\\u{point:04x}" if point < 0x10000 else f"\\U{point:08x}"
