"""Markers: the fixed text around the parts of a model's output, as a format describes it.

A marker is spelled as the chat template writes it, and matches with any white space between its
pieces. It may contain slots, which stand for text that varies: `{name}` for the tool's name,
`{key}` for an argument's, `{id}`, `{index}` for the number of a call, and `{any}` for other words
on the line. A match has a bounded length, so looking ahead for one keeps parsing linear.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

import regex

from stoker.text.scanner import Parsing, Scanner

SLOT = re.compile(r"(\{(?:name|key|id|index|any|arguments)\})")

_TAG = re.compile(r"<[^<>\s{}]+>|\[/?[A-Z][A-Z_ ]*\]")
_PIECE = re.compile(rf"{SLOT.pattern}|{_TAG.pattern}|\w+|.", re.DOTALL)
_LETTER = re.compile(r"[^\W\d_]")
_GAP = r"\s{0,64}+"
_PUNCTUATION = "<>\"'(){},="

# The white space that may come before a marker: any, the marker's own or none, or just its own.
Lead = Literal["any", "optional", "own"]


def split_pieces(text: str) -> list[str]:
    """Split text into slots, tags, words and single characters."""
    return [found[0] for found in _PIECE.finditer(text)]


def is_tag(piece: str) -> bool:
    return _TAG.fullmatch(piece) is not None


def has_letters(marker: str) -> bool:
    """Whether a marker is more than punctuation, which ordinary text has too."""
    return _LETTER.search(SLOT.sub("", marker)) is not None


def leading_space(marker: str) -> str:
    return marker[: len(marker) - len(marker.lstrip())]


def trailing_space(marker: str) -> str:
    return marker[len(marker.rstrip()) :]


def first_tag(marker: str) -> str:
    """A marker's first piece. A word that directly follows a tag belongs to it."""
    pieces = split_pieces(marker.strip())
    is_joined = len(pieces) > 1 and is_tag(pieces[0]) and pieces[1][0].isalpha()
    return "".join(pieces[: 2 if is_joined else 1])


def fill_slots(marker: str, **values: str) -> str:
    """Put these values into their slots, and leave the other slots."""
    return SLOT.sub(lambda slot: values.get(slot[0][1:-1], slot[0]), marker)


def fixed_parts(markers: Iterable[str]) -> tuple[str, ...]:
    """The text between the slots of these markers, in which special tokens may occur."""
    parts = (part.strip() for marker in markers for part in SLOT.split(marker)[::2])
    return tuple(dict.fromkeys(filter(None, parts)))


def first_characters(markers: Iterable[str]) -> tuple[str, ...]:
    """The characters with which these markers can begin, with or without their white space."""
    return tuple(sorted({text[0] for each in markers for text in (each, each.lstrip()) if text}))


def peek_marker(
    scanner: Scanner,
    marker: str,
    lead: Lead = "any",
    *,
    is_last: bool = False,
    allow_cut: bool = False,
) -> Parsing[regex.Match[str] | None]:
    """The marker's match, if it comes next. Its groups are named after the slots.

    With `is_last`, only white space may follow it. With `allow_cut`, it also matches if the text
    ends before the marker does.
    """
    return scanner.peek_pattern(_compile(marker, lead, is_last), allow_cut)


def read_marker(scanner: Scanner, marker: str, lead: Lead = "any") -> Parsing[bool]:
    """Read a marker, but not the white space at its end. Returns whether it came next."""
    if found := (yield from peek_marker(scanner, marker, lead)):
        yield from scanner.read_tag(found[0])
    return found is not None


def skip_marker(scanner: Scanner, marker: str) -> Parsing[None]:
    """Read as much of a closing marker as there is, since a model may drop any of its tags."""
    if not marker.strip() or (yield from read_marker(scanner, marker)):
        return
    for piece in filter(str.strip, split_pieces(marker)):
        if found := (yield from peek_marker(scanner, piece, allow_cut=True)):
            yield from scanner.read_tag(found[0])
        elif not is_tag(piece):
            return


@lru_cache(maxsize=4096)
def _compile(marker: str, lead: Lead, is_last: bool) -> regex.Pattern[str]:
    """A marker's pattern. No part of it gives back what it has matched, except for `{any}`."""
    pieces = split_pieces(marker.strip())
    patterns = []
    for index, piece in enumerate(pieces):
        if SLOT.fullmatch(piece):
            following = "".join(pieces[index + 1 : index + 2])[:1]
            is_after_tag = has_letters("".join(pieces[:index]))
            patterns.append(_build_slot_pattern(piece[1:-1], following, is_after_tag))
        elif piece.strip():
            patterns.append(regex.escape(piece))
    own = regex.escape(leading_space(marker))
    start = {"any": _GAP, "optional": f"(?:{own})?+", "own": own}[lead]
    return regex.compile(start + _GAP.join(patterns) + (rf"{_GAP}\Z" if is_last else ""))


def _build_slot_pattern(slot: str, following: str, is_after_tag: bool) -> str:
    """The pattern of a slot, which ends at the marker's `following` character."""
    if slot == "any":
        return r"[^\n{]{0,80}?"
    if slot == "index":
        return r"[0-9]{1,9}+"
    if not following:
        return rf"(?P<{slot}>[\w.-]{{1,256}}+)"
    excluded = regex.escape(following + ("<>" if is_after_tag else _PUNCTUATION))
    return rf"(?!/)(?P<{slot}>[^\n{excluded}]{{1,256}}+)"
