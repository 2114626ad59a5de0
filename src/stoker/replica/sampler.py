"""From logits to tokens and their logprobs."""

from collections.abc import Sequence

from torch import Tensor

from stoker.config import LogprobsMode
from stoker.messages import Logprobs
from stoker.ops.interface import Ask, Draw, Drawn, Ops
from stoker.replica.request import Request


class Sampler:
    def __init__(self, ops: Ops, mode: LogprobsMode) -> None:
        self._ops = ops
        self._processed = mode.startswith("processed")
        self._normalise = mode.endswith("logprobs")

    def sample(self, logits: Tensor, requests: Sequence[Request], draws: Sequence[Draw]) -> Drawn:
        """A token for each row. One outside the vocabulary says why there is none."""
        asks = [
            Ask(row, 0, request.sampling.logprobs, request.sampling.logprob_ids)
            for row, request in enumerate(requests)
            if request.sampling.logprobs is not None
        ]
        return self._ops.draw(logits, draws, asks, self._processed, self._normalise)

    def score(self, logits: Tensor, asks: Sequence[Ask]) -> list[Logprobs]:
        return self._ops.score(logits, asks, self._normalise)
