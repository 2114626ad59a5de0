"""The API server's part of structured output and of thinking token budgets."""

import json
from functools import partial

from stoker import checks
from stoker.config import StructuredOutputsConfig
from stoker.engine import threads
from stoker.engine.request import Constraint, GenerationRequest, SchemaCheck, StructuredOutputs
from stoker.errors import GenerationFailed, RequestError
from stoker.ipc.engine_messages import Grammar, ReasoningConfig, StructuredOutputSpec, Vocabulary
from stoker.structured_output.checker import GrammarChecker
from stoker.text.tokenizer import Tokenizer

MAX_GRAMMAR_CHARACTERS = 1_000_000
MAX_PATTERN_CHARACTERS = 1024
# Enough for any usual indentation. With no bound, a small model writes whitespace to max_tokens.
DEFAULT_WHITESPACE_PATTERN = r"\x20|\n[\x20\t]{0,24}"


class StructuredOutputResolver:
    """Builds a request's `StructuredOutputSpec`, and checks grammars and finished outputs.

    The checks run in helper processes. Inside `Engine.run_in_thread`, a check returns at once and
    its error is raised when the thread's work has ended, so that no thread waits for a helper.
    """

    def __init__(
        self, config: StructuredOutputsConfig, tokenizer: Tokenizer | None, eos_token_ids: list[int]
    ) -> None:
        self._config = config
        self._checker = GrammarChecker()
        self._vocabulary = None
        if tokenizer and (known := tuple(t for t in eos_token_ids if t < tokenizer.vocab_size)):
            self._vocabulary = Vocabulary(
                str(tokenizer.directory), known, tuple(tokenizer.checksums.items()), tokenizer.mode
            )

    def resolve_structured_output(
        self, request: GenerationRequest, constraint: Constraint | None
    ) -> StructuredOutputSpec | None:
        """What the worker needs to enforce a constraint or a thinking budget, if there is one."""
        reasoning = request.reasoning if request.constrain_after_reasoning else None
        budget = _resolve_thinking_budget(request, reasoning)
        if constraint is None:
            if budget is None:
                return None
            vocabulary = self._require_vocabulary("thinking_token_budget")
            return StructuredOutputSpec(vocabulary, None, reasoning, budget)
        vocabulary = self._require_vocabulary(constraint.field)
        grammar = self._build_grammar(constraint, request.sampling_fields.structured_outputs)
        if self._config.enable_in_reasoning:
            return StructuredOutputSpec(vocabulary, grammar)
        return StructuredOutputSpec(vocabulary, grammar, reasoning, budget)

    def check_grammar(self, spec: StructuredOutputSpec, field: str) -> None:
        """Raise a `RequestError` if the grammar does not compile."""
        if spec.grammar:
            problem = self._checker.check_grammar(spec.vocabulary, spec.grammar)
            threads.finish_with(problem, partial(_raise_if_unusable, field))

    def check_output(self, check: SchemaCheck) -> None:
        """Raise `GenerationFailed` if a finished text does not match its schema."""
        vocabulary = self._require_vocabulary(check.field)
        problem = self._checker.validate_output(vocabulary, check.schema, check.text)
        threads.finish_with(problem, partial(_raise_if_invalid, check))

    def _require_vocabulary(self, field: str) -> Vocabulary:
        if self._vocabulary is None:
            raise RequestError(f"{field} needs a tokenizer with an end token.", param=field)
        return self._vocabulary

    def _build_grammar(self, constraint: Constraint, options: StructuredOutputs | None) -> Grammar:
        kind, value, field = constraint.kind, constraint.value, constraint.field
        if kind == "json_object":
            kind = "json"
            value = {"type": "object"}
        if kind == "choice" and not value:
            raise RequestError(f"{field} is empty.", param=field)
        try:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            text.encode()
        except (TypeError, ValueError, RecursionError) as error:  # Only from the Python API.
            raise RequestError(f"{field} is not JSON: {error}.", param=field) from None
        checks.require_at_most(field, text, MAX_GRAMMAR_CHARACTERS, "characters")

        options = options or StructuredOutputs()
        whitespace = options.whitespace_pattern
        if whitespace is None:
            is_compact = options.disable_any_whitespace or self._config.disable_any_whitespace
            whitespace = "" if is_compact else DEFAULT_WHITESPACE_PATTERN
        checks.require_at_most(
            "whitespace_pattern", whitespace, MAX_PATTERN_CHARACTERS, "characters"
        )
        disable_additional_properties = (
            options.disable_additional_properties or self._config.disable_additional_properties
        )
        return Grammar(kind, text, whitespace, disable_additional_properties, constraint.prefix)


def _resolve_thinking_budget(
    request: GenerationRequest, reasoning: ReasoningConfig | None
) -> int | None:
    field = "thinking_token_budget"
    budget = request.sampling_fields.thinking_token_budget
    if budget is None or budget == -1:
        return None
    checks.require_range(field, budget, 0, checks.INT64_RANGE[1])
    if reasoning is None and request.prompt_field == "prompt":
        raise RequestError(
            f"{field} needs a conversation: nothing marks the reasoning after a bare prompt.",
            param=field,
        )
    return budget if reasoning else None  # A model that does not reason meets any budget.


def _raise_if_unusable(field: str, problem: str | None) -> None:
    if problem is not None:
        raise RequestError(f"{field} is not usable: {problem.rstrip('.')}.", param=field)


def _raise_if_invalid(check: SchemaCheck, problem: str | None) -> None:
    if problem is not None:
        raise GenerationFailed(
            f"{check.subject} {problem.rstrip('.')}.",
            "Ask again with another seed, or say in the prompt what the schema requires.",
            param=check.field,
        )
