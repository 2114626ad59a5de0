"""Joins the ids of two texts for a cross-encoder, as the tokenizers library does.

So a query is tokenized once, however many documents it is paired with.
"""

from typing import Any, Literal, NamedTuple, Self


class PairTemplate(NamedTuple):
    """The special tokens before, between and after two texts."""

    prefix: list[int]
    separator: list[int]
    suffix: list[int]
    num_first_type: int | None  # How many of the separator have token type 0. None: all tokens do.

    @classmethod
    def from_tokenizer(cls, tokenizer: Any) -> Self:
        probe = tokenizer.encode("a", "a")
        length = len(tokenizer.encode("a", add_special_tokens=False))
        positions = [i for i, is_added in enumerate(probe.special_tokens_mask) if not is_added]
        first, second = positions[0], positions[length]
        between = slice(first + length, second)
        return cls(
            probe.ids[:first],
            probe.ids[between],
            probe.ids[second + length :],
            probe.type_ids[between].count(0) if probe.type_ids[second] else None,
        )

    @property
    def num_special_tokens(self) -> int:
        return len(self.prefix) + len(self.separator) + len(self.suffix)

    def join(self, first: list[int], second: list[int]) -> list[int]:
        return self.prefix + first + self.separator + second + self.suffix

    def find_second_segment(self, first: list[int]) -> int | None:
        """Where token type 1 begins in a pair with this first text, if it does."""
        if self.num_first_type is None:
            return None
        return len(self.prefix) + len(first) + self.num_first_type


def cut(ids: list[int], length: int, side: Literal["left", "right"]) -> list[int]:
    """Drop tokens on one side, so that at most `length` are left."""
    return ids[max(len(ids) - length, 0) :] if side == "left" else ids[:length]


def cut_longest_first(
    first: list[int], second: list[int], length: int, side: Literal["left", "right"]
) -> tuple[list[int], list[int]]:
    """Cut a pair to `length` tokens in all, by transformers' strategy `longest_first`.

    The shorter text keeps up to half, and the longer gets the rest.
    """
    num_shorter = min(len(first), len(second), length // 2)
    num_first = length - num_shorter if len(first) > len(second) else num_shorter
    return cut(first, num_first, side), cut(second, length - num_first, side)
