"""The API server's part in structured output and in budgets for reasoning."""

import json
from functools import partial

from stoker.config import GrammarConfig
from stoker.engine import checks, threads
from stoker.engine.request import Constraint, Request, StructuredOutputs, Validation
from stoker.errors import GenerationFailed, RequestError
from stoker.grammar.checker import Checker
from stoker.messages import Grammar, Guidance, Vocabulary
from stoker.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1_000_000
MAX_PATTERN_CHARACTERS = 1024
# Enough for any usual layout. With no bound, a small model writes whitespace until it is cut off.
WHITESPACE = r"\x20|\n[\x20\t]{0,24}"


class Guider:
    def __init__(self, config: GrammarConfig, tokenizer: Tokenizer | None, ends: list[int]) -> None:
        self._config, self._checker = config, Checker()
        self._vocabulary = None
        if tokenizer and (known := tuple(token for token in ends if token < tokenizer.size)):
            self._vocabulary = Vocabulary(
                str(tokenizer.folder), known, tuple(tokenizer.checksums.items()), tokenizer.mode
            )

    def guidance(self, request: Request, constraint: Constraint | None) -> Guidance | None:
        thinking, budget = request.thinking, _budget(request)
        if constraint is None and budget is None:
            return None
        vocabulary = self._vocabulary_for(
            constraint.field if constraint else "thinking_token_budget"
        )
        if constraint is None:
            return Guidance(vocabulary, None, thinking, budget)
        grammar = self._grammar(constraint, request.options.structured_outputs)
        if self._config.enable_in_reasoning:
            return Guidance(vocabulary, grammar)
        return Guidance(vocabulary, grammar, thinking, budget)

    def check(self, guidance: Guidance, field: str) -> None:
        if guidance.grammar:
            fault = self._checker.fault(guidance.vocabulary, guidance.grammar)
            threads.finish_with(fault, partial(_refuse, field))

    def validate(self, validation: Validation) -> None:
        vocabulary = self._vocabulary_for(validation.field)
        fault = self._checker.violation(vocabulary, validation.schema, validation.text)
        threads.finish_with(fault, partial(_reject, validation))

    def _vocabulary_for(self, field: str) -> Vocabulary:
        if self._vocabulary is None:
            raise RequestError(f"{field} needs a tokenizer with an end token.", param=field)
        return self._vocabulary

    def _grammar(self, constraint: Constraint, layout: StructuredOutputs | None) -> Grammar:
        kind, value, field = constraint.kind, constraint.value, constraint.field
        if kind == "json_object":
            kind, value = "json", {"type": "object"}
        if kind == "choice" and not value:
            raise RequestError(f"{field} is empty.", param=field)
        try:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            text.encode()
        except (TypeError, ValueError, RecursionError) as error:  # From Python's own callers.
            raise RequestError(f"{field} is not JSON: {error}.", param=field) from None
        checks.at_most(field, text, MAX_GRAMMAR_CHARACTERS, "characters")

        layout, config = layout or StructuredOutputs(), self._config
        whitespace = layout.whitespace_pattern
        if whitespace is None:
            compact = layout.disable_any_whitespace or config.disable_any_whitespace
            whitespace = "" if compact else WHITESPACE
        checks.at_most("whitespace_pattern", whitespace, MAX_PATTERN_CHARACTERS, "characters")
        closed = layout.disable_additional_properties or config.disable_additional_properties
        return Grammar(kind, text, whitespace, closed)


def _budget(request: Request) -> int | None:
    budget, field = request.options.thinking_token_budget, "thinking_token_budget"
    if budget is None or budget == -1:
        return None
    checks.within(field, budget, 0, checks.INT64[1])
    if request.thinking is None and request.prompt_field == "prompt":
        raise RequestError(
            f"{field} needs a conversation: nothing marks the reasoning after a bare prompt.",
            param=field,
        )
    return budget if request.thinking else None  # A model that does not reason is within it.


def _refuse(field: str, fault: str | None) -> None:
    if fault is not None:
        raise RequestError(f"{field} is not usable: {fault.rstrip('.')}.", param=field)


def _reject(validation: Validation, fault: str | None) -> None:
    if fault is not None:
        raise GenerationFailed(
            f"{validation.subject} {fault.rstrip('.')}.",
            "Ask again with another seed, or say in the prompt what the schema requires.",
            param=validation.field,
        )
