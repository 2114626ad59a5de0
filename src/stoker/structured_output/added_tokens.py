"""Lets a grammar match the text of an added token, such as `<think>` or `<|endoftext|>`.

llguidance does not treat added tokens as text. But where a grammar allows only one continuation, it
forces the tokenizer's own tokens for that text, and then rejects the added tokens among them. The
same happens to text that the tokenizer normalizes.
"""

import re

from llguidance import LLMatcher, LLTokenizer

from stoker.text.tokenizer import Tokenizer

_TAG = re.compile(r"<[^<>]+>")
_TOKEN_BY_ID = re.compile(rb"\xff\[(\d+)\]")  # A token id among a grammar's forced bytes.
_MAX_TOKEN_BYTES = 256


class AddedTokens:
    """Corrects llguidance's bitmasks and matchers for a tokenizer's added tokens.

    The text of a special token is generated as ordinary tokens, since detokenizing would skip it.
    Any other added token may stand for its text, which is how the model learned to write it.
    """

    def __init__(self, trie: LLTokenizer, tokenizer: Tokenizer) -> None:
        self._trie = trie
        self._tokenizer = tokenizer
        self._non_text_ids = set(filter(trie.is_special_token, range(trie.vocab_size)))
        self._id_by_text = {
            tokenizer.token_bytes(token).decode(errors="replace"): token
            for token in self._non_text_ids - tokenizer.special_ids
        }
        self._ordinary_ids = {
            token: trie.greedy_tokenize(text) for text, token in self._id_by_text.items()
        }

    def find_mentioned(self, grammar: str) -> list[int]:
        """Return the added tokens whose text is in a grammar, except those that it names by id."""
        tags = set(_TAG.findall(grammar.replace("\\", "")))
        ids = sorted(self._id_by_text[tag] for tag in tags if tag in self._id_by_text)
        return [token for token in ids if f"<[{token}]>" not in tags]

    def find_allowed(self, matcher: LLMatcher, mentioned: list[int]) -> list[int]:
        """Return the tokens of `mentioned` whose text the matcher allows next."""
        return [
            token
            for token in mentioned
            if matcher.validate_tokens(self._ordinary_ids[token]) == len(self._ordinary_ids[token])
        ]

    def find_forced(self, matcher: LLMatcher) -> int | None:
        """Return the next token, if the grammar forces text that llguidance would mistokenize."""
        forced = matcher.compute_ff_bytes()
        texts = _TOKEN_BY_ID.split(forced)[::2]
        if all(self._is_tokenized_as_text(text) for text in texts if text):
            return None
        if by_id := _TOKEN_BY_ID.match(forced):
            return int(by_id[1])
        text = texts[0]
        token = self._trie.tokenize_bytes(text)[0]
        is_usable = token in self._ordinary_ids or token not in self._non_text_ids
        if is_usable and text.startswith(self._tokenizer.token_bytes(token)):
            return token
        return self._trie.greedy_tokenize(text[:_MAX_TOKEN_BYTES].decode(errors="ignore"))[0]

    def accept_token(self, matcher: LLMatcher, token: int) -> None:
        """Advance the matcher by a token, or by its text if it is an added token used as text."""
        if token in self._ordinary_ids and not matcher.validate_tokens([token]):
            matcher.consume_tokens(self._ordinary_ids[token])
        else:
            matcher.consume_token(token)

    def _is_tokenized_as_text(self, text: bytes) -> bool:
        ids = self._trie.tokenize_bytes(text)
        return self._non_text_ids.isdisjoint(ids) and self._trie.decode_bytes(ids) == text
