"""Choosing and scoring tokens."""

from collections.abc import Sequence

from torch import Tensor

from stoker.messages import Logprobs
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, require, view
from stoker.ops.interface.sampling import Ask, Draw, SamplingOps


class CpuSampling(CpuBase, SamplingOps):
    def sample(self, logits: Tensor, draws: Sequence[Draw], keep: bool = False) -> list[int]:
        require(logits.shape[0] == len(draws), "a row without a draw")
        return self._device.sample(view(logits), [_kernels.Draw(*draw) for draw in draws], keep)

    def score(self, logits: Tensor, asks: Sequence[Ask], normalise: bool = True) -> list[Logprobs]:
        count, width = logits.shape
        for ask in asks:
            fits = all(0 <= token < width for token in (ask.token, *ask.named))
            require(fits and 0 <= ask.row < count, "a bad index")
        scores = self._device.score(view(logits), [_kernels.Ask(*ask) for ask in asks], normalise)
        return [Logprobs(s.value, s.rank, s.top_ids, s.top_values) for s in scores]
