"""Judges Stoker's logprobs against transformers', with tolerances from the measured noise.

A position's error is the mean difference in the logprobs of its token and of Stoker's top tokens.
A fault often shows only in some positions, such as those past a window or in decode, so each short
span of them is judged apart. A span is judged by its median, which one near tie does not move.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.intmath import ceil_div
from stoker.verify.engine_run import Sample
from stoker.verify.report import Difference, LogprobsResult

SPAN_POSITIONS = 32
# Stoker's error and the noise are two draws from one distribution, whose tail is long.
SPAN_FACTOR = 4
POSITION_FACTOR = 20
MIN_TOLERANCE = 1e-4  # A float32 logit near 100 is exact to only 1e-5.
MAX_ERROR = 1e6  # The error where only one side is finite. JSON has no infinity.


class Measurement(NamedTuple):
    """A sample, and transformers' logprobs for the tokens that `compared_ids` gives."""

    sample: Sample
    exact: Tensor  # In float32, [positions, tokens].
    rounded: Tensor  # The same, with Stoker's rounding.
    best: Tensor  # The highest logprob of `exact` in the whole vocabulary, [positions].
    flipped: Tensor | None = None  # Like `rounded`, with every near tie of a top-k flipped too.

    @property
    def errors(self) -> Tensor:
        ours = [[each.logprob, *each.top_logprobs] for each in self.sample.logprobs]
        return _mean_difference(torch.tensor(ours), self.exact)

    @property
    def noise(self) -> Tensor:
        return _mean_difference(self.rounded, self.exact)

    def tail_for(self, sample: Sample) -> "Measurement | None":
        """The measurement of a sample that exactly repeats the end of this one, if it does."""
        start = -len(sample.logprobs)
        is_same = sample.token_ids == self.sample.token_ids
        if not (is_same and sample.logprobs == self.sample.logprobs[start:]):
            return None
        return Measurement(sample, self.exact[start:], self.rounded[start:], self.best[start:])


class _Span(NamedTuple):
    """Consecutive positions of a sample, and the median of their errors."""

    first: int
    last: int
    error: float
    tolerance: float

    @property
    def differs(self) -> bool:
        return self.error > self.tolerance


def compared_ids(sample: Sample) -> Tensor:
    """For each position with logprobs, its own token and then Stoker's top tokens."""
    own_ids = sample.token_ids[sample.first_position :]
    return torch.tensor(
        [[own, *each.top_token_ids] for own, each in zip(own_ids, sample.logprobs, strict=True)]
    )


def perplexities(measurement: Measurement) -> tuple[float, float]:
    """Stoker's and transformers' perplexity over a sample's prompt."""
    count = len(measurement.sample.logprobs) - len(measurement.sample.generated_ids)
    ours = torch.tensor([each.logprob for each in measurement.sample.logprobs[:count]])
    theirs = measurement.exact[:count, 0]
    return float((-ours.mean()).exp()), float((-theirs.mean()).exp())


class Judge:
    """The tolerances of one run.

    `has_top_k` says that the model selects experts or keys. Any rounding can then flip a near tie
    and move a single position by much, so only spans are judged.
    """

    def __init__(self, measurements: list[Measurement], has_top_k: bool) -> None:
        noise = torch.cat([measurement.noise for measurement in measurements])
        self.noise = float(noise.median())
        spans = [span for each in measurements for span in self._spans(each)]
        # A fault that shows in most spans is not excused by near ties, which affect only a few.
        self._allows_near_ties = has_top_k and 2 * sum(span.differs for span in spans) < len(spans)
        self._max_tolerance = (
            None if has_top_k else POSITION_FACTOR * max(float(noise.max()), MIN_TOLERANCE)
        )

    def suspects_near_ties(self, measurement: Measurement) -> bool:
        """Whether a sample differs in a way that another choice of experts or keys may explain."""
        return self._allows_near_ties and any(span.differs for span in self._spans(measurement))

    def judge(self, measurement: Measurement) -> tuple[LogprobsResult, list[Difference]]:
        sample = measurement.sample
        errors = measurement.errors
        spans = list(self._spans(measurement))
        worst = max(spans, key=lambda span: span.error / span.tolerance)
        differences = [*self._check_logprobs(sample, spans, errors), *_check_greedy(sample)]
        is_best = measurement.exact[:, 0] >= measurement.best
        result = LogprobsResult(
            name=sample.prompt.name,
            agrees=not differences,
            num_positions=len(errors),
            num_generated=len(sample.generated_ids),
            num_generated_same=int(is_best[-len(sample.generated_ids) :].sum()),
            error=worst.error,
            tolerance=worst.tolerance,
            flips_near_ties=measurement.flipped is not None,
            max_error=float(errors.max()),
            max_tolerance=self._max_tolerance,
        )
        return result, differences

    def _spans(self, measurement: Measurement) -> Iterator[_Span]:
        """Divide the prompt's positions into even spans. The generated ones are one more."""
        sample = measurement.sample
        errors = measurement.errors
        noises = [measurement.noise]
        if measurement.flipped is not None:
            noises.append(_mean_difference(measurement.flipped, measurement.exact))
        rows = torch.arange(len(errors))
        num_prompt = len(rows) - len(sample.generated_ids)
        groups = [rows[num_prompt:]]
        if num_prompt:
            groups[:0] = rows[:num_prompt].tensor_split(ceil_div(num_prompt, SPAN_POSITIONS))
        for group in groups:
            span_noise = max(self.noise, *(float(each[group].median()) for each in noises))
            yield _Span(
                first=sample.first_position + int(group[0]),
                last=sample.first_position + int(group[-1]),
                error=float(errors[group].median()),
                tolerance=max(SPAN_FACTOR * span_noise, MIN_TOLERANCE),
            )

    def _check_logprobs(
        self, sample: Sample, spans: list[_Span], errors: Tensor
    ) -> Iterator[Difference]:
        name = sample.prompt.name
        if span := next((span for span in spans if span.differs), None):
            is_decode = span.first >= len(sample.prompt_ids)
            yield Difference(
                "logprobs",
                name,
                f"The logprobs of the {name} prompt first differ at positions {span.first} to "
                f"{span.last}{' (the generated tokens)' if is_decode else ''}: by "
                f"{span.error:.2g}, where {span.tolerance:.2g} is allowed.",
            )
        elif errors.max() > (self._max_tolerance or MAX_ERROR / 2):
            yield Difference(
                "logprobs",
                name,
                f"The logprobs of the {name} prompt differ by {errors.max():.2g} at position "
                f"{sample.first_position + int(errors.argmax())}, far more than at the others.",
            )


def _check_greedy(sample: Sample) -> Iterator[Difference]:
    """Check that each generated token is the most likely one by Stoker's own logprobs.

    If those agree with transformers', a token that is not its first choice too is a near tie.
    """
    generated = sample.logprobs[-len(sample.generated_ids) :]
    for index, (token, logprobs) in enumerate(zip(sample.generated_ids, generated, strict=True)):
        if logprobs.logprob < max(logprobs.top_logprobs):
            yield Difference(
                "generated",
                sample.prompt.name,
                f"Greedy token {index} after the {sample.prompt.name} prompt is {token}, though "
                f"{logprobs.top_token_ids[0]} is more likely.",
            )
            return


def _mean_difference(first: Tensor, second: Tensor) -> Tensor:
    """The mean absolute difference in each row."""
    differences = (first - second).abs().masked_fill(first == second, 0)
    return differences.mean(1).nan_to_num(nan=MAX_ERROR).clamp(max=MAX_ERROR)
