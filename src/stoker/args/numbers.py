"""Argument types for numbers within a range, with vLLM's suffixes such as 32k and 4G."""

import math
import re

from stoker.args.base import ArgType, InvalidValue

MAX_INT64 = 2**63 - 1  # Config travels between processes with 64-bit integers.
SUFFIXED_NUMBER = r"\d{1,20}(?:\.\d{1,20})?[kmgt]|\d{1,20}[KMGT]"


def expand_suffix(text: str) -> int:
    """Return the value of text that matches SUFFIXED_NUMBER.

    The arithmetic is in integers, since 32.3 * 1000 is not 32300 in floats.
    """
    whole, _, decimals = text[:-1].partition(".")
    suffix = text[-1]
    base = 1024 if suffix.isupper() else 1000
    unit: int = base ** ("kmgt".index(suffix.lower()) + 1)
    divisor: int = 10 ** len(decimals)
    return int(whole + decimals) * unit // divisor


def integer(low: int, high: int = MAX_INT64, metavar: str = "N") -> ArgType:
    """Make the type of an integer from `low` to `high`, inclusive."""

    def parse(text: str) -> int:
        text = text.strip()
        if re.fullmatch(r"\d+\.\d+[KMGT]", text):
            raise InvalidValue("K, M, G and T take whole numbers. Decimals go with k, m, g and t.")
        try:
            value = expand_suffix(text) if re.fullmatch(SUFFIXED_NUMBER, text) else int(text)
        except ValueError:
            value = low - 1
            if re.fullmatch(r"\d+ ?[kmgt]i?b", text, re.IGNORECASE):
                raise InvalidValue("write a size without the B, as in 4G.") from None
        if low <= value <= high:
            return value
        if high == MAX_INT64 and value < low:
            raise InvalidValue(f"expected a whole number, {low} or more.")
        raise InvalidValue(f"expected a whole number from {low} to {high}.")

    return ArgType(metavar, parse, is_numeric=True)


def number(metavar: str, *, high: float = 1e9, positive: bool = False) -> ArgType:
    """Make the type of a float from 0 to `high`. `positive` excludes 0."""

    def parse(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value <= high or (positive and value == 0):  # NaN fails every comparison.
            low = "above 0" if positive else "from 0"
            raise InvalidValue(f"expected a number {low} up to {high:,.0f}.")
        return value

    return ArgType(metavar, parse, is_numeric=True)
