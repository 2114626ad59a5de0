"""Compiles grammars into llguidance matchers for one tokenizer."""

import json
import re
from functools import lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stoker.intmath import ceil_div
from stoker.ipc.engine_messages import Grammar, Vocabulary
from stoker.structured_output.added_tokens import AddedTokens
from stoker.structured_output.gbnf import gbnf_to_lark, is_gbnf
from stoker.structured_output.protocol import GrammarError
from stoker.structured_output.translate import to_lark
from stoker.text.lark_literals import literal
from stoker.text.tokenizer import Tokenizer

GRAMMAR_CACHE_SIZE = 32
_MAX_ERROR_CHARACTERS = 400
_LIMIT_ERROR = re.compile(
    r"too many expressions|fuel exhausted|too big|schema too large|Unable to determine"
)
_SCHEMA_ERROR_PREFIX = re.compile(r"at \d+\(\d+\): failed to compile JSON schema: ")
# The CPU limit bounds the work. llguidance's default limits refuse 500 optional properties.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)
# Where GBNF is matched one character at a time, each byte of the vocabulary costs Earley items.
_GBNF_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=20_000_000, verbose_errors=False
)


class GrammarCompiler:
    """Holds llguidance's token trie for a tokenizer, and an LRU cache of compiled grammars."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        directory = Path(vocabulary.directory)
        checksums = dict(vocabulary.checksums)
        self.tokenizer = Tokenizer(directory, checksums, vocabulary.tokenizer_mode)
        self._trie = LLTokenizer(self.tokenizer.to_json(), eos_token=list(vocabulary.eos_token_ids))
        self.added_tokens = AddedTokens(self._trie, self.tokenizer)
        self._eos_token_ids = vocabulary.eos_token_ids
        self.eos_bitmask = self.make_bitmask(*vocabulary.eos_token_ids)
        self._compiled = lru_cache(GRAMMAR_CACHE_SIZE)(self._compile)

    def new_matcher(self, grammar: Grammar) -> LLMatcher:
        """Return a matcher at the start of a grammar. It is a copy, so sequences share no state."""
        return self._compiled(grammar).deep_copy()

    def clear_cache(self) -> None:
        self._compiled.cache_clear()

    def new_matcher_until(self, marker: str) -> LLMatcher:
        """Return a matcher for any text that ends with `marker`. No token may run past it."""
        lark = f"start: text\ntext[lazy]: /(?s:.*)/ {literal(marker)}"
        return self.new_matcher(Grammar("grammar", lark, ""))

    def tokenize(self, text: bytes) -> list[int]:
        """Return token ids whose bytes are exactly `text`, as the model would write it."""
        ids = self.tokenizer.encode(text.decode(errors="ignore"), special=False)
        # The tokenizer may have added a leading space.
        round_trips = b"".join(map(self.tokenizer.token_bytes, ids)) == text
        return ids if round_trips else self._trie.tokenize_bytes(text, parse_special=True)

    def make_bitmask(self, *tokens: int, base: bytes = b"") -> bytes:
        """Return a bitmask that allows `tokens`, and whatever `base` allows."""
        bits = bytearray(base or ceil_div(self._trie.vocab_size, 32) * 4)
        for token in tokens:
            bits[token // 8] |= 1 << (token % 8)
        return bytes(bits)

    def _compile(self, grammar: Grammar) -> LLMatcher:
        if grammar.kind == "grammar" and is_gbnf(grammar.text):
            lark = gbnf_to_lark(grammar.text, self.tokenize, self._eos_token_ids)
            limits = _GBNF_LIMITS
        else:
            lark = to_lark(grammar)
            limits = _LIMITS
        if grammar.prefix:
            lark = _with_prefix(grammar.prefix, lark)
        matcher = LLMatcher(self._trie, lark, log_level=0, limits=limits)
        raise_on_error(matcher)
        return matcher


def _with_prefix(prefix: str, lark: str) -> str:
    """A grammar for a Lark expression followed by this grammar, which keeps its own rules."""
    outer = {"lark_grammar": f"start: {prefix} @inner"}
    return json.dumps({"grammars": [outer, {"name": "inner", "lark_grammar": lark}]})


def raise_on_error(matcher: LLMatcher) -> None:
    """Raise `GrammarError`, with a message fit for a client, if the matcher has failed."""
    if matcher.is_error():
        # Drop the source excerpts: they quote generated Lark, which the client may never have seen.
        lines = matcher.get_error().removesuffix("<non-verbose/>").splitlines()
        reason = " ".join(line.strip() for line in lines if line[:7].strip(" 0123456789") != "|")
        reason = reason.replace("Token range end too large:", "the vocabulary has no token")
        if _LIMIT_ERROR.search(reason):
            raise GrammarError("it is too large or too complex to enforce")
        reason = _SCHEMA_ERROR_PREFIX.sub("", reason).replace(
            "NoExtensionBias", "nothing can match it"
        )
        raise GrammarError(reason[:_MAX_ERROR_CHARACTERS])
