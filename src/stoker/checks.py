"""Checks of the values in a request. Each raises a `RequestError` that names the field."""

import math
from collections.abc import Collection, Sized
from typing import NoReturn, TypeVar

from stoker.errors import ContextExceeded, RequestError

T = TypeVar("T")

INT64_RANGE = (-(2**63), 2**63 - 1)
MAX_REPEATED_BYTES = 16 << 20


def short_repr(value: object) -> str:
    """The `repr` of a client's value, shortened to fit in an error message."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def require_range(
    field: str, value: float, low: float, high: float = math.inf, *, exclude_low: bool = False
) -> None:
    """Require a finite value from `low` to `high`."""
    # The test is for what is allowed, because NaN fails every comparison.
    meets_low = value > low if exclude_low else value >= low
    if meets_low and value <= high and value != math.inf:
        return
    bounds = f"above {low}" if exclude_low else f"at least {low}"
    if high < INT64_RANGE[1] or value > high:
        bounds += f" and at most {high}"
    elif not isinstance(value, int):
        bounds += " and finite"
    raise RequestError(f"{field} must be {bounds}, not {short_repr(value)}.", param=field)


def require_token_ids(field: str, ids: Collection[int], vocab_size: int) -> None:
    """Require every id to be in the vocabulary."""
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(
                f"{field} holds the token id {short_repr(token)}, which is out of vocabulary.",
                f"This model's ids are 0 to {vocab_size - 1}.",
                param=field,
            )


def require_at_most(field: str, items: Sized, limit: int, noun: str = "entries") -> None:
    """Require at most `limit` items. `noun` is what the error calls them."""
    if len(items) > limit:
        raise RequestError(
            f"{field} has {len(items):,} {noun}, and the limit is {limit:,}.", param=field
        )


def require_reply_size(field: str, num_bytes: int) -> None:
    """Limit the text that a reply repeats from its request, summed over all choices."""
    if num_bytes > MAX_REPEATED_BYTES:
        raise RequestError(
            f"{field} would put {num_bytes:,} bytes of text in the reply, "
            f"and the limit is {MAX_REPEATED_BYTES:,}.",
            "Send less text, or ask for fewer choices.",
            param=field,
        )


def require_tokenizer(field: str, tokenizer: T | None) -> T:
    """Return the tokenizer that `field` needs, or raise if the server runs without one."""
    if tokenizer is None:
        raise RequestError(
            f"{field} needs a tokenizer, and the server runs with --skip-tokenizer-init.",
            param=field,
        )
    return tokenizer


def raise_prompt_too_long(
    field: str, max_model_len: int, num_tokens: int, *, at_least: bool = False
) -> NoReturn:
    """Refuse a prompt that overflows the context. `at_least` means that counting stopped early.

    Keep the wording: clients shorten a conversation when they recognize it. LangChain and LiteLLM
    look for "prompt is too long", and Claude Code reads the two numbers after it, which must have
    no commas. Clients of vLLM look for "maximum context length is N tokens".
    """
    count = f"at least {num_tokens}" if at_least else str(num_tokens)
    # A prompt that fills the context leaves no room for the reply.
    limit = max_model_len - 1 if num_tokens == max_model_len else max_model_len
    raise ContextExceeded(
        f"The prompt is too long: {count} tokens > {limit} maximum. This model's maximum context "
        f"length is {max_model_len} tokens, for prompt and reply together.",
        f"Send a shorter {field}." if field == "prompt" else f"Reduce {field}.",
        param=field,
    )


def raise_context_exceeded(field: str, max_model_len: int, problem: str) -> NoReturn:
    """Refuse a request that overflows the context, in the words that vLLM's clients look for."""
    raise ContextExceeded(
        f"This model's maximum context length is {max_model_len} tokens, but {problem}.",
        f"Send a shorter {field}." if field == "prompt" else f"Reduce {field}.",
        param=field,
    )
