"""Guessing a sequence's next tokens, so that one step can check several.

A guess is accepted only if it is the token that the seeded sampler picks there anyway. Speculation
therefore changes speed, and never output.
"""

from typing import Protocol

from stoker.config import SpeculationConfig
from stoker.ops.interface import Ops
from stoker.replica.ngrams import NgramIndex
from stoker.replica.request import Request
from stoker.replica.runner import Runner
from stoker.scheduler.sequence import Span

# A step that is bound by memory takes about as long as the arithmetic of this many rows.
FREE_ROWS = 6
MAX_GUESSES = 32  # In one step. No batch that is bound by memory has a use for more.
MAX_CATCH_UP = 256  # Tokens that a draft model may compute before it guesses.


class Drafter(Protocol):
    cost: float  # Of making one guess, in steps of the model.

    def follow(self, spans: list[Span]) -> None:
        """The model is about to compute these spans of prompts."""

    def guess(self, wanted: dict[Request, int]) -> dict[Request, list[int]]:
        """Up to that many tokens for each. Their blocks are reserved."""


def worth_guessing(acceptance: float, streams: int, cost: float, most: int) -> int:
    """How many guesses are expected to save more time than their rows take from everyone."""
    price = streams / (streams + FREE_ROWS) + cost
    return sum(acceptance**depth > price for depth in range(1, most + 1))


class NgramDrafter:
    """Proposes what followed the last time that the latest tokens appeared."""

    cost = 0.0

    def __init__(self, config: SpeculationConfig) -> None:
        self._config = config

    def follow(self, spans: list[Span]) -> None:
        pass

    def guess(self, wanted: dict[Request, int]) -> dict[Request, list[int]]:
        return {request: self._continuation(request, count) for request, count in wanted.items()}

    def _continuation(self, request: Request, count: int) -> list[int]:
        if request.ngrams is None:
            request.ngrams = NgramIndex(self._config.lookup_min, self._config.lookup_max)
        start = request.ngrams.find(request.tokens)
        if start is None:
            return []
        following = request.tokens[start : start + count]
        # A match that runs into the end is a loop, and goes round again.
        return [following[i % len(following)] for i in range(count)]


class ModelDrafter:
    """A smaller model that samples with the same noise. Its cache uses the same block numbers."""

    def __init__(self, runner: Runner, ops: Ops, step_tokens: int, cost: float) -> None:
        self.cost = cost
        self._runner, self._ops, self._catch_up = runner, ops, min(step_tokens, MAX_CATCH_UP)

    def follow(self, spans: list[Span]) -> None:
        # Streams catch up when they next want a guess. A gap would only make guesses worse.
        if prompts := [span for span in spans if span.sequence.pending > 1]:
            self._runner.hidden(prompts)
        for sequence, _, stop in prompts:
            assert isinstance(sequence, Request)
            sequence.drafted = stop

    def guess(self, wanted: dict[Request, int]) -> dict[Request, list[int]]:
        guesses: dict[Request, list[int]] = {request: [] for request in wanted}
        active, room = list(wanted), max(1, self._catch_up // max(len(wanted), 1))
        while active:
            spans = []
            for request in active:
                stop = len(request.tokens)
                spans.append(Span(request, max(min(request.drafted, stop - 1), stop - room), stop))
                request.drafted = stop
            logits = self._runner.last_logits(spans)
            tokens = self._ops.sample(logits, [request.draw(logits.shape[1]) for request in active])
            made = {r: token for r, token in zip(active, tokens, strict=True) if token >= 0}
            for request, token in made.items():
                guesses[request].append(token)
                request.tokens.append(token)
            active = [request for request in made if len(guesses[request]) < wanted[request]]
        for request, tokens in guesses.items():
            request.drop_last(len(tokens))
        return guesses
