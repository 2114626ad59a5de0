"""Tokenizes with BERT's tokenizers through a cache of words, which gives the library's ids.

The library takes a tenth as long for a passage as a small encoder does, mostly to track offsets.
Most words of a text have been seen before, and looking them up costs a small part of that.
"""

import json
from itertools import chain
from typing import Any

from tokenizers import models, pre_tokenizers

MAX_WORDS = 1 << 17  # At most about 60 MiB.
MAX_WORD_CHARACTERS = 32
MAX_WORD_TOKENS = 6  # A run of Chinese or Korean has a token or more for each character.

_SEPARATOR = "~"  # Rare, and always one token: its own, or the unknown token.
# These keep a space or a newline as whitespace, and carry nothing across it.
_WORDWISE_NORMALIZERS = {"BertNormalizer", "Lowercase"}


def list_normalizers(tokenizer: Any) -> list[dict[str, Any]]:
    """The settings of each step of a tokenizer's normalizer, as tokenizer.json has them."""
    if tokenizer.normalizer is None:
        return []
    settings = json.loads(tokenizer.normalizer.__getstate__())
    return list(settings.get("normalizers", [settings]))


def is_wordwise(tokenizer: Any) -> bool:
    """Whether a text's ids are always those of its words, split at spaces and newlines.

    BERT's pre-tokenizer splits at all whitespace and drops it, and WordPiece sees one piece at a
    time. Added tokens are found before that, so none may have whitespace in it.
    """
    if not (
        isinstance(tokenizer.model, models.WordPiece)
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and all(step["type"] in _WORDWISE_NORMALIZERS for step in list_normalizers(tokenizer))
    ):
        return False
    for token in tokenizer.get_added_tokens_decoder().values():
        text = token.content
        if token.normalized and tokenizer.normalizer:
            text = tokenizer.normalizer.normalize_str(text)
        if text.split() != [text]:
            return False
    return True


class WordCache:
    """The ids of recent words, for a tokenizer that `is_wordwise`. Any thread may use it."""

    def __init__(self, tokenizer: Any, max_words: int = MAX_WORDS) -> None:
        self._tokenizer = tokenizer
        self._max_words = max_words
        self._ids_by_word: dict[str, tuple[int, ...]] = {}
        ((self._separator_id,),) = self._encode_batch([_SEPARATOR])

    def __len__(self) -> int:
        return len(self._ids_by_word)

    def encode(self, text: str) -> list[int]:
        """The ids of a text, without the special tokens that are put around one."""
        # Not at other whitespace: `str.split` counts characters that BERT's normalizer deletes.
        words = text.replace("\n", " ").split(" ")
        pieces: list[Any] = list(map(self._ids_by_word.get, words))
        if None in pieces:
            missing = [index for index, piece in enumerate(pieces) if piece is None]
            found = self._encode_words(list({words[index] for index in missing}))
            for index in missing:
                pieces[index] = found[words[index]]
        return list(chain.from_iterable(pieces))

    def _encode_words(self, words: list[str]) -> dict[str, tuple[int, ...]]:
        found = dict(zip(words, map(tuple, self._encode_each(words)), strict=True))
        for word, ids in found.items():
            if len(word) <= MAX_WORD_CHARACTERS and len(ids) <= MAX_WORD_TOKENS:
                if len(self._ids_by_word) >= self._max_words:
                    self._ids_by_word.clear()  # The frequent words are soon back.
                self._ids_by_word[word] = ids
        return found

    def _encode_each(self, words: list[str]) -> list[list[int]]:
        """Encode the words as one text, since each text costs the library as much as two words."""
        (ids,) = self._encode_batch([f" {_SEPARATOR} ".join([*words, ""])])
        if ids.count(self._separator_id) != len(words):  # A word has that token too.
            return self._encode_batch(words)
        pieces = []
        start = 0
        for _ in words:
            stop = ids.index(self._separator_id, start)
            pieces.append(ids[start:stop])
            start = stop + 1
        return pieces

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]
