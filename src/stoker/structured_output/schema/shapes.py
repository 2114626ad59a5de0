"""Intersections of shapes, and what is left of a number or a string when another is taken away."""

import math
import re
from dataclasses import replace
from fractions import Fraction
from typing import TypeVar

from stoker.structured_output.schema import dialect
from stoker.structured_output.schema.model import (
    Array,
    Bound,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    Values,
    term,
)

MAX_EXCLUDED_NUMBERS = 16  # Each one splits a range.
MAX_EXCLUDED_CHARACTERS = 400  # Of all excluded strings. Each is a state of an automaton.

T = TypeVar("T")
Sized = TypeVar("Sized", String, Array, Object)


def intersection(a: Shape, b: Shape) -> Shape | None:
    """None if it is plain that no value has both shapes."""
    if isinstance(a, Values) or isinstance(b, Values):
        listed, other = (a, b) if isinstance(a, Values) else (b, a)
        assert isinstance(listed, Values)
        if isinstance(other, Values) and len(other.values) < len(listed.values):
            listed, other = other, listed  # An enum may be met by a union with a title for each.
        values = tuple(value for value in listed.values if contains(other, value))
        return Values(values) if values else None
    if isinstance(a, Number) and isinstance(b, Number):
        return _numbers(a, b)
    if isinstance(a, Number) or isinstance(b, Number) or type(a) is not type(b):
        return None
    low = max(a.low, b.low)
    high = min((each for each in (a.high, b.high) if each is not None), default=None)
    if high is not None and low > high:
        return None
    if isinstance(a, String) and isinstance(b, String):
        required, excluded = _joined(a.patterns, b.patterns), _joined(a.excluded, b.excluded)
        if set(required) & set(excluded):
            return None
        return String(low, high, required, excluded, _joined(a.formats, b.formats))
    if isinstance(a, Array) and isinstance(b, Array):
        length = max(len(a.prefix), len(b.prefix))
        prefix = tuple(term(a.item(index) + b.item(index)) for index in range(length))
        return Array(low, high, prefix, term(a.items + b.items), a.unique or b.unique)
    assert isinstance(a, Object)
    assert isinstance(b, Object)
    keys = _joined(a.required, b.required)
    if high is not None and len(keys) > high:
        return None
    return Object(low, high, _joined(a.members, b.members), keys, term(a.names + b.names))


def contains(shape: Shape, value: Scalar) -> bool:
    if isinstance(shape, Values):
        return value in shape
    if isinstance(shape, String) and isinstance(value, str):
        return (
            shape.low <= len(value) <= (len(value) if shape.high is None else shape.high)
            and all(dialect.search(pattern, value) for pattern in shape.patterns)
            and not any(dialect.search(pattern, value) for pattern in shape.excluded)
        )
    if isinstance(shape, Number) and is_number(value):
        assert isinstance(value, int | float)
        return shape == Number() or bool(_numbers(shape, Number(False, Bound(value), Bound(value))))
    return False


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_decimal(number: int | float) -> Fraction:
    """The number as it was written: 0.1 is a tenth."""
    return Fraction(number if isinstance(number, int) else repr(number))


def narrowed(shape: Shape, others: list[Shape]) -> list[Shape]:
    """The parts of a shape that have each of the others."""
    return [part for other in others if (part := intersection(shape, other))]


def other_sizes(shape: Sized) -> list[Shape]:
    """Values of its type that are too short or too long for it."""
    shorter: list[Shape] = [type(shape)(high=shape.low - 1)] if shape.low else []
    return shorter if shape.high is None else [*shorter, type(shape)(low=shape.high + 1)]


def number_without(shape: Number, other: Number) -> list[Shape]:
    """No grammar of llguidance's says "not a multiple", so such numbers stay."""
    step, own = _step(other), _step(shape)
    if step and not (own and own % step == 0):
        return [shape]
    outside: list[Shape] = []
    if other.low:
        outside.append(Number(high=Bound(other.low.value, not other.low.exclusive)))
    if other.high:
        outside.append(Number(low=Bound(other.high.value, not other.high.exclusive)))
    return narrowed(shape, outside)


def string_without(shape: String, other: String) -> list[Shape]:
    unmatched: list[Shape] = [String(excluded=(pattern,)) for pattern in other.patterns]
    return narrowed(shape, other_sizes(other) + unmatched)


def without_values(shape: Shape, other: Values) -> list[Shape]:
    values = [value for value in other.values if contains(shape, value)]
    if (
        isinstance(shape, String)
        and 0 < sum(len(str(v)) + 1 for v in values) <= MAX_EXCLUDED_CHARACTERS
    ):
        listed = "|".join(re.escape(str(value)) for value in values)
        return [replace(shape, excluded=_joined(shape.excluded, (rf"\A(?:{listed})\Z",)))]
    if isinstance(shape, Number) and 0 < len(values) <= MAX_EXCLUDED_NUMBERS:
        cuts = [Bound(v, True) for v in sorted(v for v in values if isinstance(v, int | float))]
        pairs = zip([None, *cuts], [*cuts, None], strict=True)
        return narrowed(shape, [Number(False, low, high) for low, high in pairs])
    return [shape]


def _numbers(a: Number, b: Number) -> Number | None:
    low = max(filter(None, (a.low, b.low)), default=None)
    high = min(filter(None, (a.high, b.high)), key=lambda h: (h.value, -h.exclusive), default=None)
    both = Number(a.integer or b.integer, low, high, _common_multiple(a.step, b.step))
    if low is None or high is None:
        return both
    if step := _step(both):
        first, last = as_decimal(low.value) / step, as_decimal(high.value) / step
        return both if ceiling(first, low.exclusive) <= -ceiling(-last, high.exclusive) else None
    if low.value == high.value:
        return None if low.exclusive or high.exclusive else both
    return both if low.value < high.value else None


def ceiling(number: int | float | Fraction, exclusive: bool) -> int:
    """The first integer from here on, or after here."""
    return math.floor(number) + 1 if exclusive else math.ceil(number)


def _step(shape: Number) -> Fraction | None:
    return _common_multiple(shape.step, Fraction(1) if shape.integer else None)


def _common_multiple(a: Fraction | None, b: Fraction | None) -> Fraction | None:
    if a is None or b is None:
        return a or b
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _joined(a: tuple[T, ...], b: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(a + b)) if a and b else a or b
