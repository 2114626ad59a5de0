"""Incremental detokenization: turns a choice's tokens into text as they are sampled."""

import codecs
from collections.abc import Sequence

from stoker.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MAX_CHARACTER_BYTES = 4


class Detokenizer:
    """Decodes the tokens that continue a prompt, one at a time.

    Bytes are held back until they form a UTF-8 character or prove invalid. With `skip_special`,
    special tokens are left out, except for `tag_ids`, which the output parsers need to see.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        skip_special: bool,
        tag_ids: frozenset[int] = frozenset(),
    ) -> None:
        self._tokenizer = tokenizer
        # The two sets are kept apart, since their difference would be a copy for each choice: a
        # request may have 1,024 choices, and a model 6,000 special ids.
        self._skipped_ids = tokenizer.special_ids if skip_special else frozenset()
        self._tag_ids = tag_ids
        self._is_first = self._skipped_ids.issuperset(prompt) and tag_ids.isdisjoint(prompt)
        self._decoder = _Utf8Decoder("replace")
        self._decoder.decode(b"".join(map(tokenizer.token_bytes, prompt[-_MAX_CHARACTER_BYTES:])))
        self._prompt_partial_bytes = self._decoder.getstate()[
            0
        ]  # A character that the prompt began.

    def skipped_text(self, token: int) -> str:
        """The text of a special token that is left out, or "" for any other token."""
        if token in self._skipped_ids and token not in self._tag_ids:
            return self._tokenizer.token_bytes(token).decode(errors="replace")
        return ""

    def push(self, token: int) -> str:
        """The text that this token completes."""
        if token in self._skipped_ids and token not in self._tag_ids:
            return ""
        token_bytes = self._tokenizer.token_bytes(token, first=self._is_first)
        self._is_first = False
        return self._decode(token_bytes, final=False)

    def flush(self) -> str:
        """The text of the bytes still held back when the output ends."""
        return self._decode(b"", final=True)

    def _decode(self, token_bytes: bytes, final: bool) -> str:
        text = self._decoder.decode(token_bytes, final)
        if self._prompt_partial_bytes:
            self._prompt_partial_bytes += token_bytes
        if self._prompt_partial_bytes and text:
            partial_bytes = self._prompt_partial_bytes
            self._prompt_partial_bytes = b""
            if not partial_bytes.startswith(text[0].encode()):
                return text[1:]  # Drop the U+FFFD that stands for the prompt's invalid bytes.
        return text
