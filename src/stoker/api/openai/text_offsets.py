"""Computes a completion's `text_offset`: the character at which each token begins."""

import codecs
from collections.abc import Sequence

from stoker.text.detokenizer import Detokenizer
from stoker.text.tokenizer import Tokenizer


class TextOffsets:
    """Tracks offsets by detokenizing as the reply does, as a token may be part of a character."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool, start: int = 0
    ) -> None:
        self._tokenizer = tokenizer
        self._length = start
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special)

    def push(self, token: int) -> int:
        """Add the next token, and return its offset."""
        before = self._length
        piece = self._tokenizer.token_bytes(token)
        self._length += len(self._detokenizer.push(token))
        if not piece or piece[0] & 0xC0 == 0x80:  # A UTF-8 continuation byte.
            return before
        # Count from the end, as the token also turns an unfinished character before it into U+FFFD.
        own, _ = codecs.utf_8_decode(piece, "replace", False)
        return max(before, self._length - len(own))
