"""Text from tokens as they come, one request at a time."""

import codecs
from collections.abc import Sequence

from stoker.text.tokenizer import Tokenizer

_Utf8 = codecs.getincrementaldecoder("utf-8")
_LONGEST_CHARACTER = 4


class Detokenizer:
    """Continues a prompt. Bytes wait until they make a character, or until nothing can."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special: bool,
        tag_ids: frozenset[int] = frozenset(),
    ) -> None:
        self._tokenizer = tokenizer
        # Not their difference: a request may have 1,024 of these, and a model 6,000 special ids.
        self._special = tokenizer.special_ids if skip_special else frozenset()
        self._tag_ids = tag_ids
        self._first = self._special.issuperset(prompt) and tag_ids.isdisjoint(prompt)
        self._decoder = _Utf8("replace")
        self._decoder.decode(b"".join(map(tokenizer.piece, prompt[-_LONGEST_CHARACTER:])))
        self._unfinished = self._decoder.getstate()[0]  # A character that the prompt began.

    def skipped(self, token: int) -> str:
        """The text of a special token that is left out. Empty for any other token."""
        if token in self._special and token not in self._tag_ids:
            return self._tokenizer.piece(token).decode(errors="replace")
        return ""

    def push(self, token: int) -> str:
        if token in self._special and token not in self._tag_ids:
            return ""
        piece = self._tokenizer.piece(token, first=self._first)
        self._first = False
        return self._decode(piece, final=False)

    def flush(self) -> str:
        return self._decode(b"", final=True)

    def _decode(self, piece: bytes, final: bool) -> str:
        text = self._decoder.decode(piece, final)
        if self._unfinished:
            self._unfinished += piece
        if self._unfinished and text:
            begun, self._unfinished = self._unfinished, b""
            if not begun.startswith(text[0].encode()):
                return text[1:]  # Broken for good, but the prompt's and not ours.
        return text
