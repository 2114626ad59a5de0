"""Tokenizes a long text in overlapping windows, with the ids that one call would give.

One call takes about a hundred times the text's size in memory, and the allocator keeps most of it.
A window's tokens can be wrong only near its ends. So two windows are joined well away from either
end, where they agree on a long run of tokens and on the word boundaries among them.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

WINDOW_CHARACTERS = 1 << 15
# A window that begins inside a run of digits or of one letter may group all of it differently.
# Beginning at one of the next few tokens or characters finds the grouping of the whole text.
START_ATTEMPTS = 8
_MARGIN_DIVISOR = 64  # A margin is this fraction of a window: 1/64.


class _Window:
    """The tokens of `text[start:stop]`. Positions are character offsets in the whole text."""

    def __init__(self, tokenizer: Any, text: str, start: int, stop: int) -> None:
        self.start = start
        self.stop = min(stop, len(text))
        # The batch call is the one that releases the interpreter lock.
        self._encoding = tokenizer.encode_batch([text[start:stop]], add_special_tokens=False)[0]
        self.ids: list[int] = self._encoding.ids

    def position(self, index: int) -> int:
        """Where in the whole text a token begins."""
        return self.start + int(self._encoding.token_to_chars(index)[0])

    def index(self, position: int) -> int:
        """The first token that begins at `position` or later."""
        return bisect_left(range(len(self.ids)), position, key=self.position)

    def tokens_between(self, start: int, stop: int) -> list[tuple[int, int, bool]]:
        """The id and position of each token between two positions, and whether it begins a word."""
        word = self._encoding.token_to_word
        return [
            (self.ids[i], self.position(i), i == 0 or word(i) != word(i - 1))
            for i in range(self.index(start), self.index(stop))
        ]


def encode_in_windows(
    tokenizer: Any, text: str, size: int = WINDOW_CHARACTERS
) -> Iterator[list[int]]:
    """Yield the text's ids in parts, without the special tokens that are put around a text.

    A window that cannot be joined to a next one is doubled until it can.
    """
    window = _Window(tokenizer, text, 0, size)
    first_index = 0  # The window's first token that has not been yielded.
    while window.stop < len(text):
        margin = (window.stop - window.start) // _MARGIN_DIVISOR
        # The last margin is not trusted, and the one before it is compared.
        join_at = window.stop - 2 * margin
        if next_window := _find_next_window(tokenizer, text, window, join_at, margin, size):
            yield window.ids[first_index : window.index(join_at)]
            window = next_window
            first_index = next_window.index(join_at)
        else:
            window = _Window(tokenizer, text, window.start, 2 * window.stop - window.start)
    yield window.ids[first_index:]


def _find_next_window(
    tokenizer: Any, text: str, window: _Window, join_at: int, margin: int, size: int
) -> _Window | None:
    """The next window, if there is one that agrees with `window` from `join_at` on."""
    expected = window.tokens_between(join_at, join_at + margin)
    before = window.tokens_between(join_at - margin, join_at)
    if not expected or not before:
        return None
    word_starts = [position for _, position, begins_word in before if begins_word]
    first = word_starts[0] if word_starts else before[0][1]
    for start in range(first, min(first + START_ATTEMPTS, join_at)):
        # A short trial first, since a whole window for each attempt would be slow.
        trial = _Window(tokenizer, text, start, window.stop)
        if trial.tokens_between(join_at, join_at + margin) == expected:
            next_window = _Window(tokenizer, text, start, window.stop + size)
            return (
                next_window
                if next_window.tokens_between(join_at, join_at + margin) == expected
                else None
            )
    return None
