"""Where a sequence stands: before its reasoning, inside it, or in its answer."""

import copy
import time
from enum import Enum, auto

from llguidance import LLMatcher

from stoker.ipc.engine_messages import ReasoningConfig, StructuredOutputSpec
from stoker.structured_output.compiler import Compiler, check
from stoker.structured_output.protocol import Mask


class _Stage(Enum):
    UNDECIDED = auto()  # What there is could still become the opening of reasoning.
    THINKING = auto()
    ANSWERING = auto()


class Cursor:
    """Its masks follow from the tokens pushed, and from nothing else."""

    def __init__(self, compiler: Compiler, guidance: StructuredOutputSpec) -> None:
        self._compiler, self._grammar, self._budget = (
            compiler,
            guidance.grammar,
            guidance.thinking_token_budget,
        )
        self._thinking = thinking = guidance.reasoning or ReasoningConfig("", "", False)
        self._opening, self._closing = thinking.start_marker.encode(), thinking.end_marker.encode()
        self._closing_ids = compiler.spell(self._closing) if self._closing else []
        self._stop_bits = _number(compiler.allowing(*guidance.stop_token_ids, beside=compiler.ends))
        self._mentioned = compiler.added.mentioned(self._grammar.text) if self._grammar else []
        self._matcher: LLMatcher | None = None  # None without a grammar.
        self._text = b""  # The end of this stage's text, in which a marker may have begun.
        self._spent = 0  # Tokens of reasoning.
        self.longest_push = 0.0  # In CPU seconds. llguidance keeps the GIL for all but a mask.
        self._stage = _Stage.ANSWERING
        if guidance.reasoning:
            self._stage = _Stage.THINKING if thinking.starts_in_reasoning else _Stage.UNDECIDED
        self._enter(self._stage)

    def fork(self) -> "Cursor":
        """For guesses. llguidance's rollback keeps a stale mask, and some grammars lack it."""
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.deep_copy()
        return other

    def push(self, token: int) -> None:
        if self._matcher:
            began = time.thread_time()
            self._compiler.added.consume(self._matcher, token)
            self.longest_push = max(self.longest_push, time.thread_time() - began)
        if self._stage is _Stage.ANSWERING:
            return
        self._text += self._compiler.tokenizer.piece(token)
        if self._stage is _Stage.UNDECIDED:
            self._text = self._text.lstrip()
            if self._text.startswith(self._opening):
                self._enter(_Stage.THINKING)
            elif not self._opening.startswith(self._text):
                self._stage = _Stage.ANSWERING
        elif self._closing in self._text:
            self._enter(_Stage.ANSWERING)
        else:
            self._text = self._text[-len(self._closing) :]
            self._spent += 1

    def mask(self) -> Mask:
        compiler, matcher, closing = self._compiler, self._matcher, self._closing_ids
        thinking = self._stage is _Stage.THINKING
        if thinking and self._budget is not None and self._spent >= self._budget:
            forced = compiler.allowing(closing[self._spent - self._budget])
            return Mask(forced, unfinished=self._grammar is not None)
        if matcher is None:
            return Mask(b"")
        bits = self._bits(matcher, [] if thinking else self._mentioned)
        if self._stage is _Stage.UNDECIDED:
            # The grammar has failed if the opening was begun with a token that it does not allow.
            onward = compiler.spell(self._opening[len(self._text) :])[0]
            if matcher.is_error():
                return Mask(compiler.allowing(onward), unfinished=True)
            bits = compiler.allowing(onward, beside=bits)
        check(matcher)
        if thinking and len(closing) == 1:  # It may be a special token, which is no text.
            bits = compiler.allowing(*closing, beside=bits)
        if thinking or not matcher.is_accepting():
            return Mask(bits, unfinished=True)
        allowed = _number(bits) | self._stop_bits
        return Mask(allowed.to_bytes(len(bits), "little"), complete=allowed == self._stop_bits)

    def _bits(self, matcher: LLMatcher, mentioned: list[int]) -> bytes:
        compiler = self._compiler
        began = time.thread_time()
        forced, added = compiler.added.forced(matcher), compiler.added.allowed(matcher, mentioned)
        self.longest_push = max(self.longest_push, time.thread_time() - began)
        if forced is not None:
            return compiler.allowing(forced)
        bits = matcher.compute_bitmask()
        return compiler.allowing(*added, beside=bits) if added else bits

    def _enter(self, stage: _Stage) -> None:
        self._stage, self._text, self._spent = stage, b"", 0
        if self._grammar and stage is _Stage.THINKING:
            self._matcher = self._compiler.until(self._thinking.end_marker)
        elif self._grammar:
            self._matcher = self._compiler.matcher(self._grammar)


def _number(bits: bytes) -> int:
    """As integers, masks compare equal whatever their padding."""
    return int.from_bytes(bits, "little")
