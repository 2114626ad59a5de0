"""Turns a regular expression of a response template into the markers that it stands for.

The expression is never run on a model's output, where it could take any time.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import islice, product
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from stoker.text.derive.probes import MAX_MARKER_CHARACTERS, NoFormat, quote

MAX_MARKERS = 8
MAX_PATTERN_CHARACTERS = 4_000

_REPEATS = ("MAX_REPEAT", "MIN_REPEAT", "POSSESSIVE_REPEAT")
_ZERO_WIDTH = ("AT", "ASSERT", "ASSERT_NOT")
_CATEGORY_SLOTS = {"CATEGORY_SPACE": " ", "CATEGORY_DIGIT": "{index}"}


def list_markers(pattern: str, groups: Mapping[str, str]) -> list[str]:
    """Markers for the pattern's alternatives. `groups` has the text for each named group."""
    try:
        if len(pattern) > MAX_PATTERN_CHARACTERS:
            raise ValueError
        parsed = _parser.parse(re.sub(r"\(\?<(?=\w)", "(?P<", pattern), re.DOTALL)
        numbers = parsed.state.groupdict
        texts = {numbers[name]: text for name, text in groups.items() if name in numbers}
        return _expand(parsed, texts)
    except (re.error, ValueError, OverflowError, RecursionError):
        raise NoFormat(f"Stoker cannot follow the pattern {quote(pattern)}") from None


def _expand(nodes: Iterable[tuple[Any, Any]], groups: dict[int, str]) -> list[str]:
    """Markers for a sequence of the parser's nodes."""
    markers = [""]
    for operator, operand in nodes:
        options = _expand_node(str(operator), operand, groups)
        joined = dict.fromkeys(before + option for before, option in product(markers, options))
        markers = list(islice(joined, MAX_MARKERS))
        if max(map(len, markers)) > MAX_MARKER_CHARACTERS:
            raise ValueError
    return markers


def _expand_node(operator: str, operand: Any, groups: dict[int, str]) -> list[str]:
    if operator == "LITERAL":
        return [chr(operand)]
    if operator in _ZERO_WIDTH:
        return [""]
    if operator == "SUBPATTERN":
        return [groups[operand[0]]] if operand[0] in groups else _expand(operand[-1], groups)
    if operator == "ATOMIC_GROUP":
        return _expand(operand, groups)
    if operator == "GROUPREF" and operand in groups:
        return [groups[operand]]
    if operator == "BRANCH":
        return [marker for branch in operand[1] for marker in _expand(branch, groups)]
    if operator == "IN":
        return _expand_class(operand)
    if operator in ("ANY", "NOT_LITERAL"):
        return ["{id}"]
    if operator not in _REPEATS:
        raise ValueError
    least, most, nodes = operand
    options = _expand(nodes, groups)
    if options in (["{id}"], ["{index}"]):
        return options if least else ["{any}"]
    if least == 0:  # Markers match with any white space, so only one optional newline matters.
        return [""] if most > 1 and not "".join(options).strip() else [*options, ""]
    return [option * min(least, MAX_MARKER_CHARACTERS + 1) for option in options]


def _expand_class(members: list[tuple[Any, Any]]) -> list[str]:
    """Markers for a character class: its characters if it lists them, or else a slot."""
    if all(str(operator) == "LITERAL" for operator, _ in members):
        return [chr(code) for _, code in members]
    if len(members) == 1:
        member = members[0][1]
        return [
            "{index}"
            if member == (ord("0"), ord("9"))
            else _CATEGORY_SLOTS.get(str(member), "{id}")
        ]
    return ["{id}"]
