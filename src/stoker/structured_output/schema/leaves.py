"""Strings and numbers as llguidance takes them."""

import json
import math
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from stoker.structured_output.schema import patterns
from stoker.structured_output.schema.automata import TooLarge, automaton
from stoker.structured_output.schema.model import Bound, Number, Scalar, String
from stoker.structured_output.schema.patterns import Regex
from stoker.structured_output.schema.shapes import ceiling

Schema = dict[str, Any]

MAX_COUNT = 1_000_000  # No reply is longer, so a larger limit needs no grammar.
INT64_MAX = 2**63 - 1
# llguidance reads a bound as a float and then as an int64. These are the limits of what it takes.
_LOWEST = -(2**63 - 1024)
_LARGEST_OPEN = 10**17  # Where a range begins that has no end.
_SMALLEST = 1e-30
_EXACT_INTEGERS = 2**53
_MAX_STEP_DIGITS = 8

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_DAY = (
    r"(?:(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])"
    rf"|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:[zZ]|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
# llguidance's dates include 29 February of any year, which a client cannot parse.
FORMAT_PATTERNS = {
    "date": f"^{_DAY}$",
    "date-time": f"^{_DAY}[tT]{_TIME}$",
    "time": f"^{_TIME}$",
    "uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
} | {
    f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for n in range(1, 9)
}
FORMATS = {*FORMAT_PATTERNS, "duration", "email", "hostname", "ipv4", "ipv6", "uri"}


def scalars(values: list[Scalar]) -> list[Schema]:
    """An integer that no float holds is somewhere between the floats on either side of it."""
    large = [v for v in values if isinstance(v, int | float) and abs(v) > _EXACT_INTEGERS]
    listed = [value for value in values if not large or value not in large]
    found = [{"enum": listed}] if listed else []
    for value in large:
        margin = int(abs(value)) >> 52
        low, high = Bound(value - margin), Bound(value + margin)
        found.append(number(Number(isinstance(value, int), low, high)))
    return found


def number(shape: Number) -> Schema:
    """A bound beyond an int64, such as a double's own, is left to the final check."""
    low = _lower_bound(shape.low, shape.integer)
    high = _negated(_lower_bound(_negated(shape.high), shape.integer))
    if low and low.value < _LOWEST:
        low = Bound(_LOWEST) if low.value >= -INT64_MAX - 1 else None
    if high and high.value > -_LOWEST:
        fits = shape.integer and high.value <= INT64_MAX
        high = high if fits else None
    if low and low.value > _LARGEST_OPEN and not high:
        low = Bound(_LARGEST_OPEN)
    if high and high.value < -_LARGEST_OPEN and (not low or high.value < _LOWEST):
        high = Bound(-_LARGEST_OPEN)
    schema: Schema = {"type": "integer" if shape.integer else "number"}
    if low:
        schema["exclusiveMinimum" if low.exclusive else "minimum"] = low.value
    if high:
        schema["exclusiveMaximum" if high.exclusive else "maximum"] = high.value
    if shape.step and 10**-_MAX_STEP_DIGITS <= shape.step < 10**_MAX_STEP_DIGITS:
        stepped = schema | {"multipleOf": float(shape.step)}
        digits = Decimal(repr(float(shape.step))).normalize().as_tuple().digits
        if len(digits) <= _MAX_STEP_DIGITS and not refusal(json.dumps(stepped)):
            return stepped
    return schema


def _lower_bound(bound: Bound | None, integer: bool) -> Bound | None:
    if bound is None:
        return None
    if integer:
        return Bound(ceiling(*bound))
    if 0 < abs(bound.value) < _SMALLEST:
        return Bound(0, exclusive=math.copysign(1, bound.value) > 0)
    return bound


def _negated(bound: Bound | None) -> Bound | None:
    return bound and Bound(-bound.value or 0, bound.exclusive)


@lru_cache(4096)
def string(shape: String) -> Schema | None:
    """None if no string has the shape."""
    required, forbidden = regexes(shape)
    if patterns.NOTHING in required:
        return None
    conditions: list[Schema] = [{"pattern": whole(patterns.write(each))} for each in required]
    if forbidden and (either := automaton(tuple(forbidden))):
        with suppress(TooLarge):
            if (neither := either.regex([frozenset()])) is None:
                return None
            conditions.append({"pattern": whole(neither)})
    sizes = {"minLength": min(shape.low, MAX_COUNT)} if shape.low else {}
    if shape.high is not None and shape.high <= MAX_COUNT:
        sizes["maxLength"] = shape.high
    if sizes:
        conditions.append(sizes)
    validated = len(conditions)  # The rest are formats, which the final check passes over.
    for name in shape.formats:
        own = FORMAT_PATTERNS.get(name)
        conditions.append({"pattern": own} if own else {"format": name})
    # llguidance must be able to tell whether conditions that come together leave any string.
    while len(conditions) > 1:
        schema = {"type": "string", "allOf": conditions}
        if not (reason := refusal(json.dumps(schema))):
            return schema
        if "Unsatisfiable" in reason and len(conditions) <= validated:
            return None
        conditions.pop()
    return {"type": "string"} | (conditions[0] if conditions else {})


def regexes(shape: String) -> tuple[list[Regex], list[Regex]]:
    """What the whole string must match, and what it must not."""
    required: list[Regex] = []
    forbidden: list[Regex] = []
    for pattern in map(patterns.read, shape.patterns):
        required += pattern.required
        forbidden += pattern.forbidden
    for pattern in map(patterns.read, shape.excluded):
        if pattern.plain:
            forbidden += pattern.required
    return required, forbidden


def whole(regex: str) -> str:
    return f"^(?:{regex})$"


@lru_cache(4096)
def refusal(schema: str) -> str:
    """Why llguidance does not take this schema. Empty if it does."""
    return LLMatcher.validate_grammar(f"start: %json {schema}")
