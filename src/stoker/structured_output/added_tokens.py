"""Lets a constraint's text spell an added token, such as `<think>` or `<|endoftext|>`.

To llguidance such a token is not text. But where a grammar leaves no choice, it forces the
tokenizer's own tokens for what must follow, and then rejects the added ones among them. The same
happens to text that the tokenizer normalizes.
"""

import re

from llguidance import LLMatcher, LLTokenizer

from stoker.text.tokenizer import Tokenizer

_TAG = re.compile(r"<[^<>]+>")
_TOKEN_BY_ID = re.compile(rb"\xff\[(\d+)\]")  # Among the bytes that a grammar forces.
_LONGEST_TOKEN = 256


class AddedTokens:
    """A special token is spelled in ordinary ones, since a reply's text would leave it out.

    Any other added token may stand for its text, which is how the model learned to write it.
    """

    def __init__(self, trie: LLTokenizer, tokenizer: Tokenizer) -> None:
        self._trie, self._tokenizer = trie, tokenizer
        self._not_text = set(filter(trie.is_special_token, range(trie.vocab_size)))
        self._ids = {
            tokenizer.piece(token).decode(errors="replace"): token
            for token in self._not_text - tokenizer.special_ids
        }
        self._spellings = {token: trie.greedy_tokenize(text) for text, token in self._ids.items()}

    def mentioned(self, grammar: str) -> list[int]:
        """Those that may stand for text in this grammar. One that it names by id keeps to that."""
        tags = set(_TAG.findall(grammar.replace("\\", "")))
        ids = sorted(self._ids[tag] for tag in tags if tag in self._ids)
        return [token for token in ids if f"<[{token}]>" not in tags]

    def allowed(self, matcher: LLMatcher, mentioned: list[int]) -> list[int]:
        """Those of them whose text may come next."""
        return [
            token
            for token in mentioned
            if matcher.validate_tokens(self._spellings[token]) == len(self._spellings[token])
        ]

    def forced(self, matcher: LLMatcher) -> int | None:
        """The next token, if the grammar forces text that llguidance would tokenize wrongly."""
        forced = matcher.compute_ff_bytes()
        texts = _TOKEN_BY_ID.split(forced)[::2]
        if all(self._is_tokenized_as_text(text) for text in texts if text):
            return None
        if by_id := _TOKEN_BY_ID.match(forced):
            return int(by_id[1])
        text = texts[0]
        token = self._trie.tokenize_bytes(text)[0]
        usable = token in self._spellings or token not in self._not_text
        if usable and text.startswith(self._tokenizer.piece(token)):
            return token
        return self._trie.greedy_tokenize(text[:_LONGEST_TOKEN].decode(errors="ignore"))[0]

    def consume(self, matcher: LLMatcher, token: int) -> None:
        if token in self._spellings and not matcher.validate_tokens([token]):
            matcher.consume_tokens(self._spellings[token])
        else:
            matcher.consume_token(token)

    def _is_tokenized_as_text(self, text: bytes) -> bool:
        ids = self._trie.tokenize_bytes(text)
        return self._not_text.isdisjoint(ids) and self._trie.decode_bytes(ids) == text
