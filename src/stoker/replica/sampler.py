"""From logits to tokens and their logprobs."""

from collections.abc import Sequence

from torch import Tensor

from stoker.config import LogprobsMode
from stoker.messages import Logprobs
from stoker.ops.interface import Ask, Draw, Ops
from stoker.replica.request import Request


class Sampler:
    def __init__(self, ops: Ops, mode: LogprobsMode) -> None:
        self._ops = ops
        self._processed = mode.startswith("processed")
        self._normalise = mode.endswith("logprobs")

    def sample(
        self, logits: Tensor, requests: Sequence[Request], draws: Sequence[Draw]
    ) -> list[tuple[int, Logprobs | None]]:
        """A token for each row. One outside the vocabulary says why there is none."""
        tokens = self._ops.sample(logits, draws, self._processed)
        asks = []
        for row, (request, token) in enumerate(zip(requests, tokens, strict=True)):
            count, named = request.sampling.logprobs, request.sampling.logprob_ids
            if count is not None and 0 <= token < logits.shape[1]:
                asks.append(Ask(row, token, count, named))
        logprobs = dict(zip((ask.row for ask in asks), self.score(logits, asks), strict=True))
        return [(token, logprobs.get(row)) for row, token in enumerate(tokens)]

    def score(self, logits: Tensor, asks: Sequence[Ask]) -> list[Logprobs]:
        return self._ops.score(logits, asks, self._normalise) if asks else []
