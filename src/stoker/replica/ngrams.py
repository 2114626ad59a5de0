"""An index of a sequence's n-grams, so that a lookup does not search the whole context."""

from array import array
from typing import TypeVar

import numpy as np

MIN_SLOTS, MAX_SLOTS = 1 << 12, 1 << 22
SLOTS_PER_NGRAM = 8  # With fewer, the table is built again, twice as large.

_MULTIPLIER = 0x9E3779B1
_WORD = 0xFFFFFFFF

_Hash = TypeVar("_Hash", int, np.ndarray)


class NgramIndex:
    """Where each n-gram last ended. A collision forgets the older one, and costs only a guess."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._ends = np.zeros(0, np.int32)  # By hash. 0: none.
        self._shift = 0
        self._indexed = 0  # Every n-gram that ends before this position.

    def find(self, tokens: "array[int]") -> int | None:
        """The position after the last earlier copy of the longest suffix that has one.

        Between calls, tokens may only be appended.
        """
        count = len(tokens)
        wanted = count * (self._longest - self._shortest + 1) * SLOTS_PER_NGRAM
        wanted = min(max(wanted, MIN_SLOTS), MAX_SLOTS)
        if wanted > len(self._ends):
            self._build(tokens, bits=(wanted - 1).bit_length())
        for end in range(self._indexed, count):
            for _, slot in self._slots(tokens, end):
                self._ends[slot] = end
        self._indexed = count
        for length, slot in reversed(self._slots(tokens, count)):
            end = int(self._ends[slot])
            if end >= length and tokens[end - length : end] == tokens[-length:]:
                return end
        return None

    def _slots(self, tokens: "array[int]", end: int) -> list[tuple[int, int]]:
        """The length and the slot of each n-gram that ends there, the shortest first."""
        slots, hashed = [], 0
        for length in range(1, min(self._longest, end) + 1):
            hashed = _extend(hashed, tokens[end - length])
            if length >= self._shortest:
                slots.append((length, hashed >> self._shift))
        return slots

    def _build(self, tokens: "array[int]", bits: int) -> None:
        count = len(tokens)
        self._ends, self._shift, self._indexed = np.zeros(1 << bits, np.int32), 32 - bits, count
        ids, hashed = np.array(tokens, np.int64), np.zeros(count, np.int64)
        for length in range(1, min(self._longest, count - 1) + 1):
            hashed = _extend(hashed[1:], ids[: count - length])
            if length >= self._shortest:
                ends = np.arange(length, count, dtype=np.int32)
                np.maximum.at(self._ends, hashed >> self._shift, ends)


def _extend(hashed: _Hash, token: _Hash) -> _Hash:
    """The hash of an n-gram with one more token in front."""
    mixed: _Hash = ((hashed ^ hashed >> 15) + token + 1) * _MULTIPLIER & _WORD
    return mixed
