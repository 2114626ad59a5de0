"""Flips the near ties in a model's choice of experts or keys, to measure what they change.

Rounding can make Stoker choose another expert than transformers does, and neither is wrong. That
moves the logprobs far more than rounding does elsewhere, also at the positions that follow.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Two scores are a near tie within this many times the median noise of a score. That is three
# standard deviations of their difference.
NEAR_TIE_FACTOR = 6


class _Boundary(NamedTuple):
    """For each row of a top-k, the last score that is chosen."""

    indices: Tensor
    scores: Tensor
    margins: Tensor  # Over the best score that is not chosen.


class NearTies(TorchFunctionMode):
    """Records each top-k of an exact forward pass, and flips its near ties in a noisy one."""

    def __init__(self) -> None:
        super().__init__()
        self.is_flipping = False  # Set it between the two passes.
        self._boundaries: deque[_Boundary] = deque()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or not args[0].is_floating_point():
            return result
        scores, k = args[0], result.indices.shape[-1]
        if k == scores.shape[-1]:  # It chooses all, or along another dimension.
            return result
        if not self.is_flipping:
            top = scores.topk(k + 1)
            last, runner_up = top.values[..., -2:-1], top.values[..., -1:]
            boundary = _Boundary(top.indices[..., -2:-1].clone(), last.clone(), last - runner_up)
            self._boundaries.append(boundary)
            return result
        boundary = self._boundaries.popleft()
        noisy = scores.gather(-1, boundary.indices)
        noise = (noisy - boundary.scores).abs().nanmedian()
        is_near_tie = boundary.margins <= NEAR_TIE_FACTOR * noise
        demoted = scores.scatter(-1, boundary.indices, noisy.masked_fill(is_near_tie, -torch.inf))
        return demoted.topk(k)
