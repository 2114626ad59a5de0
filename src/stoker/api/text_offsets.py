"""`text_offset` of a completion: the character of its text at which each token begins."""

import codecs
from collections.abc import Sequence

from stoker.text.detokenizer import Detokenizer
from stoker.text.tokenizer import Tokenizer


class TextOffsets:
    """Decodes tokens as the reply does, since a token alone may be part of a character."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool, start: int = 0
    ) -> None:
        self._tokenizer, self._length = tokenizer, start
        self._detokenizer = Detokenizer(tokenizer, prompt, skip_special)

    def push(self, token: int) -> int:
        before, piece = self._length, self._tokenizer.piece(token)
        self._length += len(self._detokenizer.push(token))
        if not piece or piece[0] & 0xC0 == 0x80:  # It continues a character.
            return before
        # Counted from the end: it also ends any unfinished character before it, as U+FFFD.
        own, _ = codecs.utf_8_decode(piece, "replace", False)
        return max(before, self._length - len(own))
