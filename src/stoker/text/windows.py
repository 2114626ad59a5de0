"""Tokenizing a long text in overlapping windows, with the ids that one call would give.

One call takes some hundred times the text's size in memory, and the allocator keeps most of it. A
window is wrong only near its cut ends. So two are joined at a place where they agree on a long run
of tokens and on the word boundaries among them, well away from either end.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any

WINDOW_CHARACTERS = 1 << 15
# A window that begins inside a run of digits or of one letter may group all of it differently.
# Beginning at one of the next few tokens or characters finds the grouping of the whole text.
START_ATTEMPTS = 8
_MARGIN_SHARE = 64  # The parts of a window that are not trusted, and that are compared.


class _Window:
    def __init__(self, tokenizer: Any, text: str, start: int, stop: int) -> None:
        self.start, self.stop = start, min(stop, len(text))
        # The batch call is the one that releases the interpreter lock.
        self._encoding = tokenizer.encode_batch([text[start:stop]], add_special_tokens=False)[0]
        self.ids: list[int] = self._encoding.ids

    def position(self, index: int) -> int:
        """Where in the whole text a token begins."""
        return self.start + int(self._encoding.token_to_chars(index)[0])

    def index(self, position: int) -> int:
        """The first token that begins at `position` or later."""
        return bisect_left(range(len(self.ids)), position, key=self.position)

    def run(self, start: int, stop: int) -> list[tuple[int, int, bool]]:
        """The id and position of each token between two positions, and whether it begins a word."""
        word = self._encoding.token_to_word
        return [
            (self.ids[i], self.position(i), i == 0 or word(i) != word(i - 1))
            for i in range(self.index(start), self.index(stop))
        ]


def encode_in_windows(
    tokenizer: Any, text: str, size: int = WINDOW_CHARACTERS
) -> Iterator[list[int]]:
    """Consecutive parts of the ids, without the special tokens that are put around a text."""
    window, given = _Window(tokenizer, text, 0, size), 0
    while window.stop < len(text):
        margin = (window.stop - window.start) // _MARGIN_SHARE
        joint = window.stop - 2 * margin
        if following := _following(tokenizer, text, window, joint, margin, size):
            yield window.ids[given : window.index(joint)]
            window, given = following, following.index(joint)
        else:
            window = _Window(tokenizer, text, window.start, 2 * window.stop - window.start)
    yield window.ids[given:]


def _following(
    tokenizer: Any, text: str, window: _Window, joint: int, margin: int, size: int
) -> _Window | None:
    """The next window, if there is one that agrees with `window` from `joint` on."""
    expected = window.run(joint, joint + margin)
    before = window.run(joint - margin, joint)
    if not expected or not before:
        return None
    words = [position for _, position, begins_word in before if begins_word]
    first = (words or [before[0][1]])[0]
    for start in range(first, min(first + START_ATTEMPTS, joint)):
        # A short trial first, since a whole window for each attempt would be slow.
        trial = _Window(tokenizer, text, start, window.stop)
        if trial.run(joint, joint + margin) == expected:
            following = _Window(tokenizer, text, start, window.stop + size)
            return following if following.run(joint, joint + margin) == expected else None
    return None
