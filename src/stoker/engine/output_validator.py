"""Validates finished choices against their JSON schemas, which a grammar enforces only in part."""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from stoker.engine.request import ChoiceDelta, ProcessedRequest, SchemaCheck, SchemaCheckFinder
from stoker.engine.structured_output import StructuredOutputResolver
from stoker.ipc.engine_messages import ReasoningConfig, StructuredOutputSpec
from stoker.text.tokenizer import Tokenizer

RunInThread = Callable[[Callable[[], None]], Awaitable[None]]


class OutputValidator:
    """Collects the text of a request's choices, and has the helper processes validate each."""

    def __init__(
        self,
        request: ProcessedRequest,
        find_checks: SchemaCheckFinder,
        structured_output: StructuredOutputResolver,
        tokenizer: Tokenizer,
        run_in_thread: RunInThread,
    ) -> None:
        self._stop_ids = request.sampling_per_prompt[0].stop_token_ids
        self._find_checks = find_checks
        self._structured_output = structured_output
        self._tokenizer = tokenizer
        self._run_in_thread = run_in_thread
        self._texts = defaultdict[int, list[str]](list)  # By choice.

    def add(self, delta: ChoiceDelta) -> None:
        self._texts[delta.index].append(delta.text)

    async def validate(self, last: ChoiceDelta) -> None:
        """Raise a `RequestError` if the choice that `last` finishes does not match its schema."""
        text = "".join(self._texts.pop(last.index))
        if last.token is not None and last.token in self._stop_ids:
            stop_text = self._tokenizer.token_bytes(last.token).decode(errors="replace")
            if last.text.endswith(stop_text):
                text = text.removesuffix(stop_text)

        def run_checks() -> None:
            for check in self._find_checks(text):
                self._structured_output.check_output(check)

        await self._run_in_thread(run_checks)


def get_schema_check_finder(request: ProcessedRequest) -> SchemaCheckFinder | None:
    """The request's own finder, or else one for a JSON answer. None if nothing needs a check."""
    if request.find_schema_checks:
        return request.find_schema_checks
    spec = request.sampling_per_prompt[0].structured_output
    if spec and spec.grammar and spec.grammar.kind == "json":
        return partial(_find_answer, spec, request.constraint_field or "response_format")
    return None


def _find_answer(spec: StructuredOutputSpec, field: str, text: str) -> list[SchemaCheck]:
    assert spec.grammar
    answer = _strip_reasoning(text, spec.reasoning)
    return [SchemaCheck(spec.grammar.text, answer, "The answer", field)]


def _strip_reasoning(text: str, reasoning: ReasoningConfig | None) -> str:
    """The part of `text` that the grammar constrained, by the same rule as the worker's."""
    if reasoning and (
        reasoning.starts_in_reasoning or text.lstrip().startswith(reasoning.start_marker)
    ):
        return text.partition(reasoning.end_marker)[2]
    return text
