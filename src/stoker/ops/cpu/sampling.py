"""Choosing and scoring tokens."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from stoker.messages import Logprobs
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, require, view
from stoker.ops.interface.sampling import Ask, Draw, SamplingOps
from stoker.ops.interface.tables import TokenTable


class CpuSampling(CpuBase, SamplingOps):
    def sample(self, logits: Tensor, draws: Sequence[Draw], keep: bool = False) -> list[int]:
        require(logits.shape[0] == len(draws), "a row without a draw")
        vocab = logits.shape[1]
        native = [
            _kernels.Draw(*draw[:-2], _address(draw.counts, vocab), _address(draw.biases, vocab))
            for draw in draws
        ]
        return self._device.sample(view(logits), native, keep)

    def score(self, logits: Tensor, asks: Sequence[Ask], normalise: bool = True) -> list[Logprobs]:
        count, width = logits.shape
        for ask in asks:
            fits = all(0 <= token < width for token in (ask.token, *ask.named))
            require(fits and 0 <= ask.row < count, "a bad index")
        scores = self._device.score(view(logits), [_kernels.Ask(*ask) for ask in asks], normalise)
        return [Logprobs(s.value, s.rank, s.top_ids, s.top_values) for s in scores]


def _address(table: TokenTable | None, vocab: int) -> int:
    if table is None:
        return 0
    values = table.values
    fits = values.shape == (vocab,) and values.dtype == np.float32 and values.flags.c_contiguous
    require(fits, "a table that is not a float32 for each token")
    return values.ctypes.data
