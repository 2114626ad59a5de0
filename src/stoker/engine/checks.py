"""The checks that every field of a kind goes through."""

import math
from collections.abc import Collection, Sized
from typing import NoReturn

from stoker.errors import ContextExceeded, RequestError
from stoker.text.tokenizer import Tokenizer

INT64 = (-(2**63), 2**63 - 1)
MAX_REPEATED_BYTES = 16 << 20


def shown(value: object) -> str:
    """A client's value, short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def within(
    field: str, value: float, low: float, high: float = math.inf, *, above: bool = False
) -> None:
    """NaN fails every comparison, so this asks for what is allowed and not for what is not."""
    if not ((value > low if above else value >= low) and value <= high and value != math.inf):
        bounds = f"{'above' if above else 'at least'} {low}"
        if high < INT64[1] or value > high:
            bounds += f" and at most {high}"
        elif not isinstance(value, int):
            bounds += " and finite"
        raise RequestError(f"{field} must be {bounds}, not {shown(value)}.", param=field)


def token_ids(field: str, ids: Collection[int], count: int) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < count:
            raise RequestError(
                f"{field} holds the token id {shown(token)}, which is out of vocabulary.",
                f"This model's ids are 0 to {count - 1}.",
                param=field,
            )


def at_most(field: str, items: Sized, limit: int, noun: str = "entries") -> None:
    if len(items) > limit:
        raise RequestError(
            f"{field} has {len(items):,} {noun}, and the limit is {limit:,}.", param=field
        )


def reply_text(field: str, size: int) -> None:
    """For text that a reply repeats of its request. `size` is in bytes, over all choices."""
    if size > MAX_REPEATED_BYTES:
        raise RequestError(
            f"{field} would put {size:,} bytes of text in the reply, "
            f"and the limit is {MAX_REPEATED_BYTES:,}.",
            "Send less text, or ask for fewer choices.",
            param=field,
        )


def has_tokenizer(field: str, tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise RequestError(
            f"{field} needs a tokenizer, and the server runs with --skip-tokenizer-init.",
            param=field,
        )
    return tokenizer


def prompt_too_long(field: str, max_len: int, tokens: int, *, at_least: bool = False) -> NoReturn:
    """`at_least`: counting stopped before the prompt's end.

    Clients shorten a conversation when they find their words here. LangChain and LiteLLM look for
    "prompt is too long", and Claude Code reads the two numbers after it, which take no commas.
    Clients of vLLM look for "maximum context length is N tokens".
    """
    count = f"at least {tokens}" if at_least else str(tokens)
    most = max_len - 1 if tokens == max_len else max_len  # The reply needs a token.
    raise ContextExceeded(
        f"The prompt is too long: {count} tokens > {most} maximum. "
        f"This model's maximum context length is {max_len} tokens, for prompt and reply together.",
        f"Send a shorter {field}." if field == "prompt" else f"Reduce {field}.",
        param=field,
    )


def too_long(field: str, max_len: int, fact: str) -> NoReturn:
    # Clients look for these words, to know that they should shorten the conversation.
    raise ContextExceeded(
        f"This model's maximum context length is {max_len} tokens, but {fact}.",
        f"Send a shorter {field}." if field == "prompt" else f"Reduce {field}.",
        param=field,
    )
