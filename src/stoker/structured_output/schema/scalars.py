"""Writes string, number and enum shapes as schemas that llguidance accepts."""

import json
import math
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from stoker.structured_output.schema import patterns
from stoker.structured_output.schema.automata import AutomatonTooLarge, build_automaton
from stoker.structured_output.schema.formula import Bound, Number, Scalar, String
from stoker.structured_output.schema.patterns import Regex
from stoker.structured_output.schema.shapes import first_integer

Schema = dict[str, Any]

MAX_COUNT = 1_000_000  # No reply is longer, so a larger limit needs no grammar.
INT64_MAX = 2**63 - 1
# llguidance reads a bound as a float and then as an int64. These are the limits of what it takes.
_LOWEST_BOUND = -(2**63 - 1024)
_MAX_OPEN_RANGE_START = 10**17  # For a range with only one bound.
_MIN_BOUND_MAGNITUDE = 1e-30
_MAX_EXACT_INTEGER = 2**53
_MAX_MULTIPLE_DIGITS = 8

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


def write_enum(values: list[Scalar]) -> list[Schema]:
    """Return the schemas, as alternatives, for a list of scalars.

    An integer too large for a float to hold exactly becomes the range between its nearest floats.
    """
    large = [v for v in values if isinstance(v, int | float) and abs(v) > _MAX_EXACT_INTEGER]
    listed = [value for value in values if not large or value not in large]
    found = [{"enum": listed}] if listed else []
    for value in large:
        margin = int(abs(value)) >> 52
        low, high = Bound(value - margin), Bound(value + margin)
        found.append(write_number(Number(isinstance(value, int), low, high)))
    return found


def write_number(shape: Number) -> Schema:
    """Return a number's schema. A bound beyond int64 is left to output validation."""
    low = _lower_bound(shape.low, shape.integer)
    high = _negated(_lower_bound(_negated(shape.high), shape.integer))
    if low and low.value < _LOWEST_BOUND:
        low = Bound(_LOWEST_BOUND) if low.value >= -INT64_MAX - 1 else None
    if high and high.value > -_LOWEST_BOUND:
        is_in_range = shape.integer and high.value <= INT64_MAX
        high = high if is_in_range else None
    if low and low.value > _MAX_OPEN_RANGE_START and not high:
        low = Bound(_MAX_OPEN_RANGE_START)
    if high and high.value < -_MAX_OPEN_RANGE_START and (not low or high.value < _LOWEST_BOUND):
        high = Bound(-_MAX_OPEN_RANGE_START)
    schema: Schema = {"type": "integer" if shape.integer else "number"}
    if low:
        schema["exclusiveMinimum" if low.exclusive else "minimum"] = low.value
    if high:
        schema["exclusiveMaximum" if high.exclusive else "maximum"] = high.value
    if (
        shape.multiple_of
        and 10**-_MAX_MULTIPLE_DIGITS <= shape.multiple_of < 10**_MAX_MULTIPLE_DIGITS
    ):
        with_multiple = schema | {"multipleOf": float(shape.multiple_of)}
        digits = Decimal(repr(float(shape.multiple_of))).normalize().as_tuple().digits
        if len(digits) <= _MAX_MULTIPLE_DIGITS and not llguidance_error(json.dumps(with_multiple)):
            return with_multiple
    return schema


def _lower_bound(bound: Bound | None, integer: bool) -> Bound | None:
    """Round a lower bound to one that llguidance can represent."""
    if bound is None:
        return None
    if integer:
        return Bound(first_integer(*bound))
    if 0 < abs(bound.value) < _MIN_BOUND_MAGNITUDE:
        return Bound(0, exclusive=math.copysign(1, bound.value) > 0)
    return bound


def _negated(bound: Bound | None) -> Bound | None:
    if bound is None:
        return None
    return Bound(-bound.value or 0, bound.exclusive)  # `or 0` avoids a negative zero.


@lru_cache(4096)
def write_string(shape: String) -> Schema | None:
    """Return a string's schema, or None if no string has the shape."""
    required, forbidden = string_regexes(shape)
    if patterns.NOTHING in required:
        return None
    conditions: list[Schema] = [{"pattern": anchored(patterns.write(each))} for each in required]
    if forbidden and (forbidden_dfa := build_automaton(tuple(forbidden))):
        with suppress(AutomatonTooLarge):
            if (not_forbidden := forbidden_dfa.to_regex([frozenset()])) is None:
                return None
            conditions.append({"pattern": anchored(not_forbidden)})
    sizes = {"minLength": min(shape.low, MAX_COUNT)} if shape.low else {}
    if shape.high is not None and shape.high <= MAX_COUNT:
        sizes["maxLength"] = shape.high
    if sizes:
        conditions.append(sizes)
    num_validated = len(conditions)  # The rest are formats, which output validation ignores.
    for name in shape.formats:
        format_pattern = FORMAT_PATTERNS.get(name)
        conditions.append({"pattern": format_pattern} if format_pattern else {"format": name})
    # llguidance must be able to decide whether the conditions leave any string. Drop the last
    # condition until it can.
    while len(conditions) > 1:
        schema = {"type": "string", "allOf": conditions}
        if not (reason := llguidance_error(json.dumps(schema))):
            return schema
        if "Unsatisfiable" in reason and len(conditions) <= num_validated:
            return None
        conditions.pop()
    return {"type": "string"} | (conditions[0] if conditions else {})


def string_regexes(shape: String) -> tuple[list[Regex], list[Regex]]:
    """Return the regexes that the whole string must match, and those that it must not."""
    required: list[Regex] = []
    forbidden: list[Regex] = []
    for pattern in map(patterns.read, shape.patterns):
        required += pattern.required
        forbidden += pattern.forbidden
    for pattern in map(patterns.read, shape.excluded):
        if pattern.is_plain:
            forbidden += pattern.required
    return required, forbidden


def anchored(regex: str) -> str:
    return f"^(?:{regex})$"


@lru_cache(4096)
def llguidance_error(schema: str) -> str:
    """Return the reason why llguidance rejects a schema, or "" if it accepts it."""
    return LLMatcher.validate_grammar(f"start: %json {schema}")
