"""What one step computes. It is launched, its tokens are drawn, and then they are collected."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, islice
from typing import cast

from torch import Tensor

from stoker.config import Config
from stoker.messages import Logprobs, Output, Work
from stoker.ops.interface import ALL_MASKED, Ask, Choice, Draw, Drawn
from stoker.replica.drafters import Drafter
from stoker.replica.plan import SCORED_ROWS
from stoker.replica.request import ON_DEVICE, Request
from stoker.replica.runner import Features, Runner
from stoker.replica.sampler import Sampler
from stoker.scheduler.sequence import Span

Guesses = dict[Request, list[int]]


@dataclass(eq=False)
class Step:
    spans: list[Span]  # Without guesses. Some may be shortened or left out before the draw.
    guesses: Guesses
    decode: bool  # Its rows are logits, or else hidden states.
    origins: dict[Request, int]  # Position p is in row `origin + p`.
    rows: Callable[[], Tensor]
    outputs: list[Output] = field(default_factory=list)  # Those that need no token.
    sampled: list[Request] = field(default_factory=list)
    drawn: Drawn | None = None


class Steps:
    def __init__(self, config: Config, runner: Runner, drafter: Drafter | None) -> None:
        self._runner, self._drafter, self._block_size = runner, drafter, config.cache.block_size
        self._sampler = Sampler(runner.model.ops, config.sampling.logprobs_mode)

    def launch(
        self,
        spans: list[Span],
        guess: Callable[[list[Request]], Guesses],
        features: Features,
        before: Step | None,
        *,
        alone: bool,
    ) -> Step:
        """`before` is the step whose tokens have not been collected."""
        requests = [cast(Request, span.sequence) for span in spans]
        decode = not features and all(r.pending == 1 and r.sampling.max_tokens for r in requests)
        guesses, run = guess(requests) if decode else {}, spans
        if self._drafter and not decode:
            self._drafter.follow(spans)
        if guesses:
            for request, tokens in guesses.items():
                request.tokens.extend(tokens)
            run = [Span(r, r.computed, len(r.tokens)) for r in requests]
        fed = before.drawn.tokens if before and before.drawn else None
        rows = self._runner.launch(run, features, decode=decode, alone=alone, fed=fed)
        for request, tokens in guesses.items():
            request.drop_last(len(tokens))
        firsts = accumulate((stop - start for _, start, stop in run), initial=0)
        origins = {r: first - r.computed for r, first in zip(requests, firsts, strict=False)}
        return Step(spans, guesses, decode, origins, rows)

    def draw(self, step: Step) -> None:
        """All tokens before the step's must be known by now."""
        result, scored = step.rows(), list[tuple[Request, int]]()
        owners, draws, rows = list[Request](), list[Draw](), list[int]()
        for sequence, _, stop in step.spans:
            request = cast(Request, sequence)
            origin, ends = step.origins[request], stop == len(request.tokens)
            if not step.decode:
                output = request.output()
                scores = output.prompt_logprobs = self._score_prompt(request, result, origin, stop)
                scored += [(request, stop)] * bool(scores)
                if any(math.isnan(score.value) for score in scores):
                    output = Output(request.number, ending="not_finite")
                elif ends and not request.sampling.max_tokens:
                    output.ending = "length"
                step.outputs += [output] * bool(scores or output.ending)
                ends = ends and not output.ending
            if ends:
                own = _draws(request, step.guesses.get(request, []), self._runner.model.vocab_size)
                step.sampled.append(request)
                owners += [request] * len(own)
                draws += own
                rows += range(origin + stop - 1, origin + stop - 1 + len(own))
        if rows:
            if not step.decode:
                result = self._runner.logits(result, rows)
            elif len(rows) < len(result):
                result = self._runner.take(result, rows)
            step.drawn = self._sampler.sample(result, owners, draws)
        for request, stop in scored:  # Last, since a step that breaks off is done again.
            request.scored_up_to(stop)

    def stand_in(self, step: Step) -> None:
        """So that the next step can be planned before this one is collected."""
        for row, request in enumerate(step.sampled):
            if request.produced + 1 < request.sampling.max_tokens:
                request.tokens.append(ON_DEVICE - row)

    def collect(self, step: Step, work: Work) -> list[Output]:
        choices, outputs = iter(step.drawn.wait() if step.drawn else ()), step.outputs
        for request in step.sampled:
            guessed = step.guesses.get(request, [])
            for right, choice in enumerate(list(islice(choices, len(guessed) + 1))):
                outputs.append(self._accept(request, choice))
                if outputs[-1].ending or guessed[right : right + 1] != [choice[0]]:
                    request.learn(right, len(guessed))
                    work.guesses += [(len(guessed), right)] * bool(guessed)
                    break
            request.masks.clear()  # Those after a wrong guess.
        return outputs

    def _accept(self, request: Request, choice: Choice) -> Output:
        output, (token, logprobs) = request.output(), choice
        if 0 <= token < self._runner.model.vocab_size:
            output.token, output.logprobs = token, logprobs
            output.ending = request.append(token, self._block_size)
        else:
            output.ending = "all_masked" if token == ALL_MASKED else "not_finite"
        return output

    def _score_prompt(
        self, request: Request, hidden: Tensor, origin: int, stop: int
    ) -> list[Logprobs]:
        """Score the prompt tokens that follow the positions before `stop`."""
        first, count = request.wants_logits_from, request.sampling.prompt_logprobs or 0
        if first is None:
            return []
        stop, scores = min(stop, request.prompt_length - 1), []
        # In slices: a long prompt times a large vocabulary would not fit.
        for start in range(first, stop, SCORED_ROWS):
            positions = range(start, min(stop, start + SCORED_ROWS))
            asks = [Ask(p - start, request.tokens[p + 1], count) for p in positions]
            rows = [origin + p for p in positions]
            scores += self._sampler.score(self._runner.logits(hidden, rows), asks)
        return scores


def _draws(request: Request, guesses: list[int], vocab: int) -> list[Draw]:
    draws = [request.draw(vocab)]
    for guess in guesses:
        request.tokens.append(guess)
        draws.append(request.draw(vocab))
    request.drop_last(len(guesses))
    return draws
