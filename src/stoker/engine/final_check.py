"""Validating a finished choice, since a grammar cannot enforce all that a schema may say."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from stoker.engine.guidance import Guider
from stoker.engine.request import Delta, Job, Validation
from stoker.messages import Guidance, Thinking
from stoker.text.tokenizer import Tokenizer

OffLoop = Callable[[Callable[[], None]], Awaitable[None]]
Validations = Callable[[str], Iterable[Validation]]


class FinalCheck:
    """It collects the text of a job's choices, and has the grammar helpers validate it."""

    def __init__(
        self,
        job: Job,
        validations: Validations,
        guider: Guider,
        tokenizer: Tokenizer,
        off_loop: OffLoop,
    ) -> None:
        self._job, self._validations = job, validations
        self._guider, self._tokenizer, self._off_loop = guider, tokenizer, off_loop
        self._texts = defaultdict[int, list[str]](list)

    def add(self, delta: Delta) -> None:
        self._texts[delta.index].append(delta.text)

    async def run(self, last: Delta) -> None:
        """Raises a `RequestError` if the choice that this delta ends may not end as a success."""
        text = "".join(self._texts.pop(last.index))
        if last.token is not None and last.token in self._job.samplings[0].stop_ids:
            end = self._tokenizer.piece(last.token).decode(errors="replace")
            text = text.removesuffix(end) if last.text.endswith(end) else text

        def validate() -> None:
            for validation in self._validations(text):
                self._guider.validate(validation)

        await self._off_loop(validate)


def validations_of(job: Job) -> Validations | None:
    if job.validations:
        return job.validations
    guidance = job.samplings[0].guidance
    if guidance and guidance.grammar and guidance.grammar.kind == "json":
        return partial(_answer, guidance, job.constraint_field or "response_format")
    return None


def _answer(guidance: Guidance, field: str, text: str) -> list[Validation]:
    assert guidance.grammar
    answer = _after_reasoning(text, guidance.thinking)
    return [Validation(guidance.grammar.text, answer, "The answer", field)]


def _after_reasoning(text: str, thinking: Thinking | None) -> str:
    """The text that the grammar held for, as the cursor finds it."""
    if thinking and (thinking.opened or text.lstrip().startswith(thinking.opening)):
        return text.partition(thinking.closing)[2]
    return text
