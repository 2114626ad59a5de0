"""Choosing and scoring tokens."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.messages import Logprobs
from stoker.ops.interface.base import BaseOps
from stoker.ops.interface.tables import TokenTable

# What `sample` gives in place of a token.
NOT_FINITE = -1
ALL_MASKED = -2


class Draw(NamedTuple):
    """How to choose one token. The noise depends on the seed and the position alone."""

    temperature: float = 1.0
    min_p: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    position: int = 0
    allowed: Sequence[int] = ()
    banned: Sequence[int] = ()
    bias: Sequence[tuple[int, float]] = ()
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt: Sequence[int] = ()  # Only penalties read these two.
    output: Sequence[int] = ()
    # Bit i % 8 of byte i // 8 allows token i, and none past the end is allowed. Empty: all.
    # It is applied to the row itself, so that even raw logprobs are those of what could be chosen.
    mask: bytes = b""
    # These stand for lists that would be too long to read at every step, and add to the lists.
    counts: TokenTable | None = None  # Uses in the output: 0 for a token of the prompt, or UNSEEN.
    biases: TokenTable | None = None  # -inf bans a token. With it, `bias` is empty.


class Ask(NamedTuple):
    """Score `token` in a row of logits, with that row's `alternatives` likeliest."""

    row: int
    token: int
    alternatives: int
    named: Sequence[int] = ()  # If any, these are the alternatives.


Choice = tuple[int, Logprobs | None]


class Drawn(NamedTuple):
    tokens: Tensor  # Int32, on the device, where a later step can read them before the host has.
    wait: Callable[[], list[Choice]]


class SamplingOps(BaseOps):
    def draw(
        self,
        logits: Tensor,
        draws: Sequence[Draw],
        asks: Sequence[Ask],
        keep: bool,
        normalise: bool,
    ) -> Drawn:
        """Sample, and score the tokens that were chosen in the rows of `asks`."""
        tokens = self.sample(logits, draws, keep)
        asks = [ask._replace(token=tokens[ask.row]) for ask in asks if tokens[ask.row] >= 0]
        scores = self.score(logits, asks, normalise) if asks else []
        by_row = {ask.row: score for ask, score in zip(asks, scores, strict=True)}
        choices = [(token, by_row.get(row)) for row, token in enumerate(tokens)]
        return Drawn(self.card.upload(torch.tensor(tokens, dtype=torch.int32)), lambda: choices)

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw], keep: bool = False) -> list[int]:
        """One token for each row. With `keep`, the rows are left as the draw saw them."""

    @abstractmethod
    def score(self, logits: Tensor, asks: Sequence[Ask], normalise: bool = True) -> list[Logprobs]:
        """A row with no finite maximum scores NaN."""
