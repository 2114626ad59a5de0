"""Repeating a user's words in a message, without repeating a secret that strayed into them."""

import difflib
import re
from collections.abc import Iterable, Sequence

_NAME = re.compile(r"[-\u2010-\u2015\u2212]*(?:api[-_]?key|hf[-_]?token|[\w-]{0,60})", re.I)


def name_in(word: str) -> str:
    """The name that starts a mistyped flag, without a value that may be stuck to it."""
    match = _NAME.match(word)
    return match[0] if match else ""


def excerpt(value: str) -> str:
    """A value's first word: after a slip in quoting, the rest may be other flags and their keys."""
    head = re.split(r"\s", value.strip(), maxsplit=1)[0][:120]
    text = head if head == value.strip() else f"{head} ..."
    return text if text and text.isprintable() else ascii(text)


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """A sentence to append, or nothing if no name is near."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def alternatives(words: Sequence[str]) -> str:
    return words[0] if len(words) == 1 else f"{', '.join(words[:-1])} or {words[-1]}"
