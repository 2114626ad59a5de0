"""One sequence's grammar state, across the reasoning and the answer that follows it."""

import copy
import time
from enum import Enum, auto
from itertools import accumulate

from llguidance import LLMatcher

from stoker.ipc.engine_messages import ReasoningConfig, StructuredOutputSpec
from stoker.structured_output.compiler import GrammarCompiler, raise_on_error
from stoker.structured_output.protocol import TokenBitmask

MAX_FORCED_TOKENS = 32  # That are reported at once.


class _Stage(Enum):
    """The part of the output that a sequence is in."""

    UNDECIDED = auto()  # The text so far could still become the reasoning start marker.
    REASONING = auto()
    ANSWERING = auto()


class GrammarState:
    """Accepts a sequence's tokens one by one, and computes the bitmask for the next.

    The grammar applies to the answer only. During reasoning, any text is allowed until the thinking
    budget is spent, and then the end marker is forced. Bitmasks depend on the accepted tokens and
    on nothing else, so replaying the tokens restores the state.
    """

    def __init__(self, compiler: GrammarCompiler, spec: StructuredOutputSpec) -> None:
        self._compiler = compiler
        self._grammar = spec.grammar
        self._budget = spec.thinking_token_budget
        reasoning = spec.reasoning or ReasoningConfig("", "", False)
        self._reasoning = reasoning
        self._start_marker = reasoning.start_marker.encode()
        self._end_marker = reasoning.end_marker.encode()
        self._end_marker_ids = compiler.tokenize(self._end_marker) if self._end_marker else []
        self._stop_bits = _as_int(
            compiler.make_bitmask(*spec.stop_token_ids, base=compiler.eos_bitmask)
        )
        self._mentioned_added_tokens = (
            compiler.added_tokens.find_mentioned(self._grammar.text) if self._grammar else []
        )
        self._matcher: LLMatcher | None = None  # None without a grammar.
        self._recent_text = b""  # The tail of this stage's text, which may hold part of a marker.
        self._num_reasoning_tokens = 0
        # The CPU time of the longest call that held the GIL. While matching, llguidance releases it
        # only to compute a bitmask.
        self.max_gil_seconds = 0.0
        self._stage = _Stage.ANSWERING
        if spec.reasoning:
            self._stage = _Stage.REASONING if reasoning.starts_in_reasoning else _Stage.UNDECIDED
        self._enter_stage(self._stage)

    def clone(self) -> "GrammarState":
        """Return an independent copy, on which draft tokens can be accepted.

        Rollback is not used: llguidance's keeps a stale bitmask, and some grammars lack it.
        """
        other = copy.copy(self)
        if self._matcher:
            other._matcher = self._matcher.deep_copy()
        return other

    def accept_token(self, token: int) -> None:
        """Advance by one token, and move to the next stage if it completes a reasoning marker."""
        if self._matcher:
            start_time = time.thread_time()
            self._compiler.added_tokens.accept_token(self._matcher, token)
            self.max_gil_seconds = max(self.max_gil_seconds, time.thread_time() - start_time)
        if self._stage is _Stage.ANSWERING:
            return
        self._recent_text += self._compiler.tokenizer.token_bytes(token)
        if self._stage is _Stage.UNDECIDED:
            self._recent_text = self._recent_text.lstrip()
            if self._recent_text.startswith(self._start_marker):
                self._enter_stage(_Stage.REASONING)
            elif not self._start_marker.startswith(self._recent_text):
                self._stage = _Stage.ANSWERING
        elif self._end_marker in self._recent_text:
            self._enter_stage(_Stage.ANSWERING)
        else:
            self._recent_text = self._recent_text[-len(self._end_marker) :]
            self._num_reasoning_tokens += 1

    def next_bitmask(self) -> TokenBitmask:
        """Compute the bitmask for the next token. Raises `GrammarError` if the matcher failed."""
        compiler = self._compiler
        matcher = self._matcher
        end_marker_ids = self._end_marker_ids
        in_reasoning = self._stage is _Stage.REASONING
        # A special token matches no text, and fails the matcher once accepted.
        is_past_special = in_reasoning and matcher is not None and matcher.is_error()
        if is_past_special and (num_written := self._count_end_marker_tokens()):
            forced = compiler.make_bitmask(end_marker_ids[num_written])
            return TokenBitmask(forced, is_unfinished=True)
        if in_reasoning and self._budget is not None and self._num_reasoning_tokens >= self._budget:
            forced = compiler.make_bitmask(
                end_marker_ids[self._num_reasoning_tokens - self._budget]
            )
            return TokenBitmask(forced, is_unfinished=self._grammar is not None)
        if matcher is None:
            return TokenBitmask(b"")
        bits = self._compute_bitmask(matcher, [] if in_reasoning else self._mentioned_added_tokens)
        if self._stage is _Stage.UNDECIDED:
            # The matcher has failed if the start marker began with a token outside the grammar.
            next_marker_token = compiler.tokenize(self._start_marker[len(self._recent_text) :])[0]
            if matcher.is_error():
                return TokenBitmask(compiler.make_bitmask(next_marker_token), is_unfinished=True)
            bits = compiler.make_bitmask(next_marker_token, base=bits)
        if in_reasoning:
            bits = compiler.make_bitmask(end_marker_ids[self._count_end_marker_tokens()], base=bits)
        raise_on_error(matcher)
        if in_reasoning or not matcher.is_accepting():
            return TokenBitmask(bits, is_unfinished=True)
        allowed = _as_int(bits) | self._stop_bits
        return TokenBitmask(
            allowed.to_bytes(len(bits), "little"), must_stop=allowed == self._stop_bits
        )

    def forced_tokens(self, bitmask: TokenBitmask) -> list[int]:
        """The next tokens of the answer, if `bitmask` shows that the grammar leaves no choice."""
        if self._matcher is None or self._stage is not _Stage.ANSWERING:
            return []
        if _as_int(bitmask.bits).bit_count() != 1:
            return []
        start_time = time.thread_time()
        tokens = self._matcher.compute_ff_tokens()[:MAX_FORCED_TOKENS]
        self.max_gil_seconds = max(self.max_gil_seconds, time.thread_time() - start_time)
        return tokens

    def _count_end_marker_tokens(self) -> int:
        """How many of the end marker's first tokens the text ends with."""
        pieces = map(self._compiler.tokenizer.token_bytes, self._end_marker_ids[:-1])
        prefixes = enumerate(accumulate(pieces), start=1)
        return max((n for n, prefix in prefixes if self._recent_text.endswith(prefix)), default=0)

    def _compute_bitmask(self, matcher: LLMatcher, mentioned: list[int]) -> bytes:
        """Compute llguidance's bitmask, corrected for added tokens."""
        compiler = self._compiler
        start_time = time.thread_time()
        forced = compiler.added_tokens.find_forced(matcher)
        added = compiler.added_tokens.find_allowed(matcher, mentioned)
        self.max_gil_seconds = max(self.max_gil_seconds, time.thread_time() - start_time)
        if forced is not None:
            return compiler.make_bitmask(forced)
        bits = matcher.compute_bitmask()
        return compiler.make_bitmask(*added, base=bits) if added else bits

    def _enter_stage(self, stage: _Stage) -> None:
        self._stage = stage
        self._recent_text = b""
        self._num_reasoning_tokens = 0
        if self._grammar and stage is _Stage.REASONING:
            self._matcher = self._compiler.new_matcher_until(self._reasoning.end_marker)
        elif self._grammar:
            self._matcher = self._compiler.new_matcher(self._grammar)


def _as_int(bits: bytes) -> int:
    """Convert a bitmask to an integer, so that bitmasks compare equal whatever their padding."""
    return int.from_bytes(bits, "little")
