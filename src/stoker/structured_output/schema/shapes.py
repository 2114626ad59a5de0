"""Set operations on shapes: intersection, membership, and differences of numbers and strings."""

import math
import re
from dataclasses import replace
from fractions import Fraction
from typing import TypeVar

from stoker.structured_output.schema import regex_dialect
from stoker.structured_output.schema.formula import (
    Array,
    Bound,
    EnumValues,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    make_term,
)

MAX_EXCLUDED_NUMBERS = 16  # Each one splits a range.
MAX_EXCLUDED_CHARACTERS = 400  # In all excluded strings together. Each is a state of an automaton.

T = TypeVar("T")
Sized = TypeVar("Sized", String, Array, Object)


def intersection(a: Shape, b: Shape) -> Shape | None:
    """Return the shape of the values that have both shapes, or None if there are clearly none."""
    if isinstance(a, EnumValues) or isinstance(b, EnumValues):
        listed, other = (a, b) if isinstance(a, EnumValues) else (b, a)
        assert isinstance(listed, EnumValues)
        if isinstance(other, EnumValues) and len(other.values) < len(listed.values):
            # Iterate over the shorter: an enum may meet a union that has one titled option per
            # value.
            listed, other = other, listed
        values = tuple(value for value in listed.values if contains(other, value))
        return EnumValues(values) if values else None
    if isinstance(a, Number) and isinstance(b, Number):
        return _intersect_numbers(a, b)
    if isinstance(a, Number) or isinstance(b, Number) or type(a) is not type(b):
        return None
    low = max(a.low, b.low)
    high = min((each for each in (a.high, b.high) if each is not None), default=None)
    if high is not None and low > high:
        return None
    if isinstance(a, String) and isinstance(b, String):
        required, excluded = (
            _ordered_union(a.patterns, b.patterns),
            _ordered_union(a.excluded, b.excluded),
        )
        if set(required) & set(excluded):
            return None
        return String(low, high, required, excluded, _ordered_union(a.formats, b.formats))
    if isinstance(a, Array) and isinstance(b, Array):
        length = max(len(a.prefix), len(b.prefix))
        prefix = tuple(make_term(a.item(index) + b.item(index)) for index in range(length))
        return Array(low, high, prefix, make_term(a.items + b.items), a.unique or b.unique)
    assert isinstance(a, Object)
    assert isinstance(b, Object)
    keys = _ordered_union(a.required, b.required)
    if high is not None and len(keys) > high:
        return None
    return Object(
        low,
        high,
        _ordered_union(a.members, b.members),
        keys,
        make_term(a.property_names + b.property_names),
    )


def contains(shape: Shape, value: Scalar) -> bool:
    if isinstance(shape, EnumValues):
        return value in shape
    if isinstance(shape, String) and isinstance(value, str):
        return (
            shape.low <= len(value) <= (len(value) if shape.high is None else shape.high)
            and all(regex_dialect.search(pattern, value) for pattern in shape.patterns)
            and not any(regex_dialect.search(pattern, value) for pattern in shape.excluded)
        )
    if isinstance(shape, Number) and is_number(value):
        assert isinstance(value, int | float)
        return shape == Number() or bool(
            _intersect_numbers(shape, Number(False, Bound(value), Bound(value)))
        )
    return False


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_decimal(number: int | float) -> Fraction:
    """Return the number as it was written in decimal, so that 0.1 is exactly a tenth."""
    return Fraction(number if isinstance(number, int) else repr(number))


def intersect_each(shape: Shape, others: list[Shape]) -> list[Shape]:
    """Intersect a shape with each of the others, and drop the empty results."""
    return [part for other in others if (part := intersection(shape, other))]


def sizes_outside(shape: Sized) -> list[Shape]:
    """Return shapes for the values of the same type that are too short or too long for `shape`."""
    shorter: list[Shape] = [type(shape)(high=shape.low - 1)] if shape.low else []
    return shorter if shape.high is None else [*shorter, type(shape)(low=shape.high + 1)]


def number_without(shape: Number, other: Number) -> list[Shape]:
    """Subtract `other`. llguidance cannot express "not a multiple", so such numbers stay."""
    step = _effective_multiple(other)
    own = _effective_multiple(shape)
    if step and not (own and own % step == 0):
        return [shape]
    outside: list[Shape] = []
    if other.low:
        outside.append(Number(high=Bound(other.low.value, not other.low.exclusive)))
    if other.high:
        outside.append(Number(low=Bound(other.high.value, not other.high.exclusive)))
    return intersect_each(shape, outside)


def string_without(shape: String, other: String) -> list[Shape]:
    """Return the parts of `shape` that violate the lengths or a pattern of `other`."""
    unmatched: list[Shape] = [String(excluded=(pattern,)) for pattern in other.patterns]
    return intersect_each(shape, sizes_outside(other) + unmatched)


def without_values(shape: Shape, other: EnumValues) -> list[Shape]:
    """Subtract enumerated values from a shape, unless there are too many."""
    values = [value for value in other.values if contains(shape, value)]
    if (
        isinstance(shape, String)
        and 0 < sum(len(str(v)) + 1 for v in values) <= MAX_EXCLUDED_CHARACTERS
    ):
        listed = "|".join(re.escape(str(value)) for value in values)
        return [replace(shape, excluded=_ordered_union(shape.excluded, (rf"\A(?:{listed})\Z",)))]
    if isinstance(shape, Number) and 0 < len(values) <= MAX_EXCLUDED_NUMBERS:
        cuts = [Bound(v, True) for v in sorted(v for v in values if isinstance(v, int | float))]
        pairs = zip([None, *cuts], [*cuts, None], strict=True)
        return intersect_each(shape, [Number(False, low, high) for low, high in pairs])
    return [shape]


def _intersect_numbers(a: Number, b: Number) -> Number | None:
    low = max(filter(None, (a.low, b.low)), default=None)
    high = min(filter(None, (a.high, b.high)), key=_upper_bound_order, default=None)
    both = Number(a.integer or b.integer, low, high, _common_multiple(a.multiple_of, b.multiple_of))
    if low is None or high is None:
        return both
    if step := _effective_multiple(both):
        first, last = as_decimal(low.value) / step, as_decimal(high.value) / step
        return (
            both
            if first_integer(first, low.exclusive) <= -first_integer(-last, high.exclusive)
            else None
        )
    if low.value == high.value:
        return None if low.exclusive or high.exclusive else both
    return both if low.value < high.value else None


def _upper_bound_order(bound: Bound) -> tuple[int | float, bool]:
    """Sort key that puts the tighter of two upper bounds first."""
    return bound.value, not bound.exclusive


def first_integer(number: int | float | Fraction, exclusive: bool) -> int:
    """Return the smallest integer that is at least `number`, or above it if `exclusive`."""
    return math.floor(number) + 1 if exclusive else math.ceil(number)


def _effective_multiple(shape: Number) -> Fraction | None:
    """Return what all of a shape's values are multiples of, which for integers includes 1."""
    return _common_multiple(shape.multiple_of, Fraction(1) if shape.integer else None)


def _common_multiple(a: Fraction | None, b: Fraction | None) -> Fraction | None:
    if a is None or b is None:
        return a or b
    return Fraction(math.lcm(a.numerator, b.numerator), math.gcd(a.denominator, b.denominator))


def _ordered_union(a: tuple[T, ...], b: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(a + b)) if a and b else a or b
