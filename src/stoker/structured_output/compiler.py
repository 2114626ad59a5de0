"""A tokenizer as llguidance sees it, and the grammars that were compiled for it."""

import re
from functools import lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from stoker.ipc.engine_messages import Grammar, Vocabulary
from stoker.structured_output.added_tokens import AddedTokens
from stoker.structured_output.gbnf import gbnf_to_lark, is_gbnf
from stoker.structured_output.protocol import Unusable
from stoker.structured_output.translate import to_lark
from stoker.text.literals import literal
from stoker.text.tokenizer import Tokenizer

KEPT_GRAMMARS = 32
_REASON_CHARACTERS = 400
_OVER_A_LIMIT = re.compile(
    r"too many expressions|fuel exhausted|too big|schema too large|Unable to determine"
)
_IN_A_SCHEMA = re.compile(r"at \d+\(\d+\): failed to compile JSON schema: ")
# A timer is what bounds the work. The default counts would refuse 500 optional properties.
_LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)
# Where GBNF must be matched one character at a time, each byte of the vocabulary takes items.
_GBNF_LIMITS = LLParserLimits(
    max_items_in_row=20_000, step_max_items=20_000_000, verbose_errors=False
)


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        folder, checksums = Path(vocabulary.directory), dict(vocabulary.checksums)
        self.tokenizer = Tokenizer(folder, checksums, vocabulary.tokenizer_mode)
        self._trie = LLTokenizer(self.tokenizer.to_json(), eos_token=list(vocabulary.eos_token_ids))
        self.added = AddedTokens(self._trie, self.tokenizer)
        self._end_ids = vocabulary.eos_token_ids
        self.ends = self.allowing(*vocabulary.eos_token_ids)
        self._compiled = lru_cache(KEPT_GRAMMARS)(self._compile)

    def matcher(self, grammar: Grammar) -> LLMatcher:
        """A copy, so that nothing of one sequence is left for the next."""
        return self._compiled(grammar).deep_copy()

    def clear_cache(self) -> None:
        self._compiled.cache_clear()

    def until(self, marker: str) -> LLMatcher:
        """Any text up to the marker, and so no token that runs on past it."""
        lark = f"start: text\ntext[lazy]: /(?s:.*)/ {literal(marker)}"
        return self.matcher(Grammar("grammar", lark, ""))

    def spell(self, text: bytes) -> list[int]:
        ids = self.tokenizer.encode(text.decode(errors="ignore"), special=False)
        exact = b"".join(map(self.tokenizer.piece, ids)) == text  # Not if a space was put in front.
        return ids if exact else self._trie.tokenize_bytes(text, parse_special=True)

    def allowing(self, *tokens: int, beside: bytes = b"") -> bytes:
        bits = bytearray(beside or (self._trie.vocab_size + 31) // 32 * 4)
        for token in tokens:
            bits[token // 8] |= 1 << token % 8
        return bytes(bits)

    def _compile(self, grammar: Grammar) -> LLMatcher:
        if grammar.kind == "grammar" and is_gbnf(grammar.text):
            lark, limits = gbnf_to_lark(grammar.text, self.spell, self._end_ids), _GBNF_LIMITS
        else:
            lark, limits = to_lark(grammar), _LIMITS
        matcher = LLMatcher(self._trie, lark, log_level=0, limits=limits)
        check(matcher)
        return matcher


def check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        # What follows a line number is our own Lark, which the client may never have seen.
        lines = matcher.get_error().removesuffix("<non-verbose/>").splitlines()
        reason = " ".join(line.strip() for line in lines if line[:7].strip(" 0123456789") != "|")
        reason = reason.replace("Token range end too large:", "the vocabulary has no token")
        if _OVER_A_LIMIT.search(reason):
            raise Unusable("it is too large or too complex to enforce")
        reason = _IN_A_SCHEMA.sub("", reason).replace("NoExtensionBias", "nothing can match it")
        raise Unusable(reason[:_REASON_CHARACTERS])
