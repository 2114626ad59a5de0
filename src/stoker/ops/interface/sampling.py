"""Sampling tokens from logits, and computing logprobs."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.messages import Logprobs
from stoker.ops.interface.base import BaseOps
from stoker.ops.interface.tables import TokenTable

# What `sample` returns in place of a token id.
NOT_FINITE = -1
ALL_MASKED = -2


class Draw(NamedTuple):
    """The parameters for sampling one token.

    The random noise depends only on the seed and the position, so the batch cannot affect it.
    """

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
    # Bit i % 8 of byte i // 8 allows token i, and tokens past the end are masked. Empty allows all.
    # It is applied to the logits in place, so that even raw logprobs cover allowed tokens only.
    mask: bytes = b""
    # Tables take the place of lists too long to read at every step, and apply on top of the lists.
    counts: TokenTable | None = None  # Occurrences in the output, 0 for a prompt token, or UNSEEN.
    biases: TokenTable | None = None  # -inf bans a token. If set, `logit_bias` is empty.


class Ask(NamedTuple):
    """Asks for one token's logprob in a row of logits, and the row's `num_logprobs` best."""

    row: int
    token: int
    alternatives: int
    named: Sequence[int] = ()  # If not empty, reported in place of the best.


Choice = tuple[int, Logprobs | None]


class Drawn(NamedTuple):
    """A batch's sampled tokens, which may still be on their way to the host."""

    tokens: Tensor  # Int32, on the device, so the next step can read them before the host does.
    wait: Callable[[], list[Choice]]  # Waits for each row's token id and logprobs.


class SamplingOps(BaseOps):
    """The sampler."""

    def draw(
        self,
        logits: Tensor,
        draws: Sequence[Draw],
        asks: Sequence[Ask],
        keep: bool,
        normalise: bool,
    ) -> Drawn:
        """Sample each row, and compute the sampled token's logprobs in the requested rows.

        The `token_id` of each request is replaced by the token that was sampled in its row.
        """
        tokens = self.sample(logits, draws, keep)
        requests = [
            request._replace(token=tokens[request.row])
            for request in asks
            if tokens[request.row] >= 0
        ]
        logprobs = self.score(logits, requests, normalise) if requests else []
        by_row = {request.row: each for request, each in zip(requests, logprobs, strict=True)}
        sampled = [(token, by_row.get(row)) for row, token in enumerate(tokens)]
        return Drawn(self.card.upload(torch.tensor(tokens, dtype=torch.int32)), lambda: sampled)

    @abstractmethod
    def sample(self, logits: Tensor, draws: Sequence[Draw], keep: bool = False) -> list[int]:
        """Return a token id for each row, or NOT_FINITE or ALL_MASKED.

        With `keep_processed`, each row is overwritten with its processed logits.
        """

    @abstractmethod
    def score(self, logits: Tensor, asks: Sequence[Ask], normalise: bool = True) -> list[Logprobs]:
        """Return each request's logprobs, or its logits if `normalize` is off.

        A row with no finite maximum gives NaN.
        """
