"""An index of a sequence's n-grams, so that prompt lookup does not search the whole context."""

from array import array
from typing import NamedTuple, TypeVar

import numpy as np

MIN_BUCKETS = 1 << 12
MAX_BUCKETS = 1 << 22
BUCKETS_PER_NGRAM = 8  # With fewer, the table is rebuilt at twice the size.
MAX_MATCH_LENGTH = 32  # How far back a match that the table gave is followed.
# A match of this length is a copy. If it breaks off, as at an edit, it tends to resume within a few
# new tokens, and a few tokens on in the original.
COPY_LENGTH = 8
MAX_EDIT_TOKENS = 6

_HASH_MULTIPLIER = 0x9E3779B1
_HASH_MASK = 0xFFFFFFFF

_Hash = TypeVar("_Hash", int, np.ndarray)


class Match(NamedTuple):
    """An earlier copy of the sequence's last `length` tokens."""

    end: int
    length: int  # A copy that resumes after an edit counts as COPY_LENGTH long.


class NgramIndex:
    """A hash table of where each n-gram last ended.

    A collision forgets the older n-gram, which costs only a draft token.
    """

    def __init__(self, min_n: int, max_n: int) -> None:
        self._min_n = min_n
        self._max_n = max_n
        self._ends = np.zeros(0, np.int32)  # By bucket. 0 means empty.
        self._shift = 0
        self._num_indexed = 0  # Every n-gram that ends before this position is in the table.
        self._match: Match | None = None  # What `find` last returned,
        self._num_tokens = 0  # and how long the sequence was then.
        self._edit: tuple[int, int] | None = (
            None  # Where a copy broke off: in it, and in its original.
        )

    def find(self, token_ids: "array[int]") -> Match | None:
        """Find an earlier copy of the sequence's end. Between calls, tokens may only be appended.

        A long match is followed for as long as it holds, since its last n-gram may well have
        occurred elsewhere too.
        """
        if new_tokens := token_ids[self._num_tokens :]:
            end, length = self._match or (0, 0)
            count = len(new_tokens)
            if length >= self._max_n and token_ids[end : end + count] == new_tokens:
                self._match = Match(end + count, length + count)
            else:
                if length >= COPY_LENGTH:
                    self._edit = len(token_ids) - 1, end + count - 1
                self._match = self._look_up(token_ids)
                if not self._match or self._match.length < COPY_LENGTH:
                    self._match = self._resume_copy(token_ids) or self._match
            self._num_tokens = len(token_ids)
        return self._match

    def _resume_copy(self, token_ids: "array[int]") -> Match | None:
        """Find the last token just past where the original of a recent copy was edited."""
        if self._edit is None or len(token_ids) - self._edit[0] >= MAX_EDIT_TOKENS:
            return None
        start = self._edit[1]
        nearby = token_ids[start : min(start + MAX_EDIT_TOKENS, len(token_ids) - 1)]
        if token_ids[-1] not in nearby:
            return None
        return Match(start + nearby.index(token_ids[-1]) + 1, COPY_LENGTH)

    def _look_up(self, token_ids: "array[int]") -> Match | None:
        """The last copy of the longest n-gram with which the sequence ends."""
        length = len(token_ids)
        num_buckets = length * (self._max_n - self._min_n + 1) * BUCKETS_PER_NGRAM
        num_buckets = min(max(num_buckets, MIN_BUCKETS), MAX_BUCKETS)
        if num_buckets > len(self._ends):
            self._rebuild(token_ids, bits=(num_buckets - 1).bit_length())
        for end in range(self._num_indexed, length):
            for _, bucket in self._buckets(token_ids, end):
                self._ends[bucket] = end
        self._num_indexed = length
        for n, bucket in reversed(self._buckets(token_ids, length)):
            end = int(self._ends[bucket])
            if end >= n and token_ids[end - n : end] == token_ids[-n:]:
                while (
                    n < min(end, MAX_MATCH_LENGTH) and token_ids[end - n - 1] == token_ids[-n - 1]
                ):
                    n += 1
                return Match(end, n)
        return None

    def _buckets(self, token_ids: "array[int]", end: int) -> list[tuple[int, int]]:
        """The length and the bucket of each n-gram that ends at `end`, the shortest first."""
        buckets = []
        hashed = 0
        for n in range(1, min(self._max_n, end) + 1):
            hashed = _prepend(hashed, token_ids[end - n])
            if n >= self._min_n:
                buckets.append((n, hashed >> self._shift))
        return buckets

    def _rebuild(self, token_ids: "array[int]", bits: int) -> None:
        length = len(token_ids)
        self._ends = np.zeros(1 << bits, np.int32)
        self._shift = 32 - bits
        self._num_indexed = length
        ids = np.array(token_ids, np.int64)
        hashed = np.zeros(length, np.int64)
        for n in range(1, min(self._max_n, length - 1) + 1):
            hashed = _prepend(hashed[1:], ids[: length - n])
            if n >= self._min_n:
                ends = np.arange(n, length, dtype=np.int32)
                np.maximum.at(self._ends, hashed >> self._shift, ends)


def _prepend(hashed: _Hash, token_id: _Hash) -> _Hash:
    """The hash of an n-gram with one more token before it."""
    mixed: _Hash = (((hashed ^ (hashed >> 15)) + token_id + 1) * _HASH_MULTIPLIER) & _HASH_MASK
    return mixed
