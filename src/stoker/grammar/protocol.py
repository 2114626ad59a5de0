"""What a matcher's process is asked, and its one reply to each question."""

from msgspec import Struct

from stoker.messages import Guidance


class Opening(Struct):
    guidance: Guidance
    output: list[int] = []  # So far.
    rehearse: bool = False  # Only try the grammar out.


class Begin(Struct, tag=True):
    """A file with the Opening travels with this message, so that sending it never waits."""


class Advance(Struct, tag=True):
    tokens: list[int]
    guesses: list[int] = []  # Tokens that may follow. The matcher does not keep them.


class Mask(Struct, array_like=True, gc=False):
    bits: bytes  # Bit i % 8 of byte i // 8 allows token i. Empty: all.
    complete: bool = False  # Nothing but an end is left.


class Masks(Struct, tag=True):
    masks: list[Mask]  # For the next token, then after each guess until one is not allowed.


class Refusal(Struct, tag=True):
    reason: str


class Unusable(Exception):
    """A grammar cannot be compiled, or cannot go on. The message completes "It is not usable:"."""


Question = Begin | Advance
Reply = Masks | Refusal
