"""Reading numbers, with vLLM's suffixes, inside a range."""

import math
import re

from stoker.cli.rows import BadValue, Kind

LARGEST = 2**63 - 1  # Config travels between processes with 64-bit integers.
SUFFIXED = r"\d{1,20}(?:\.\d{1,20})?[kmgt]|\d{1,20}[KMGT]"


def expand_suffix(text: str) -> int:
    """For text that matches SUFFIXED. In integers, since 32.3 * 1000 is not 32300 in floats."""
    whole, _, decimals = text[:-1].partition(".")
    unit: int = (1024 if text[-1].isupper() else 1000) ** ("kmgt".index(text[-1].lower()) + 1)
    divisor: int = 10 ** len(decimals)
    return int(whole + decimals) * unit // divisor


def integer(low: int, high: int = LARGEST, metavar: str = "N") -> Kind:
    def read(text: str) -> int:
        text = text.strip()
        if re.fullmatch(r"\d+\.\d+[KMGT]", text):
            raise BadValue("K, M, G and T take whole numbers. Decimals go with k, m, g and t.")
        try:
            value = expand_suffix(text) if re.fullmatch(SUFFIXED, text) else int(text)
        except ValueError:
            value = low - 1
            if re.fullmatch(r"\d+ ?[kmgt]i?b", text, re.IGNORECASE):
                raise BadValue("write a size without the B, as in 4G.") from None
        if low <= value <= high:
            return value
        if high == LARGEST and value < low:
            raise BadValue(f"expected a whole number, {low} or more.")
        raise BadValue(f"expected a whole number from {low} to {high}.")

    return Kind(metavar, read, numeric=True)


def number(metavar: str, *, high: float = 1e9, positive: bool = False) -> Kind:
    def read(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not 0 <= value <= high or (positive and value == 0):  # NaN fails every comparison.
            low = "above 0" if positive else "from 0"
            raise BadValue(f"expected a number {low} up to {high:,.0f}.")
        return value

    return Kind(metavar, read, numeric=True)
