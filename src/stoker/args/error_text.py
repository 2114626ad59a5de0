"""Helpers that quote user input in error messages without leaking a secret mixed into it."""

import difflib
import re
from collections.abc import Iterable, Sequence

_NAME = re.compile(r"[-\u2010-\u2015\u2212]*(?:api[-_]?key|hf[-_]?token|[\w-]{0,60})", re.I)


def leading_name(word: str) -> str:
    """Return the name that starts a mistyped flag, without a value that may be joined to it."""
    match = _NAME.match(word)
    return match[0] if match else ""


def excerpt(value: str) -> str:
    """Return a value's first word. After a quoting mistake, the rest may hold an API key."""
    head = re.split(r"\s", value.strip(), maxsplit=1)[0][:120]
    text = head if head == value.strip() else f"{head} ..."
    return text if text and text.isprintable() else ascii(text)


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """Return " Did you mean X?" for the nearest known name, or "" if none is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def join_with_or(words: Sequence[str]) -> str:
    """Join words as "a, b or c"."""
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"
