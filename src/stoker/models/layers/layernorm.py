"""RMSNorm and LayerNorm."""

from functools import cached_property

import torch
from torch import Tensor

from stoker.ops.interface import NormWeights
from stoker.weights.spec import ParamScope


class RMSNorm:
    """Root mean square normalization of each `size` values: a whole row, or each head.

    `weight_offset` is added to the stored weight at load time.
    """

    def __init__(self, scope: ParamScope, size: int, eps: float, weight_offset: float = 0) -> None:
        self.ops = scope.ops
        self.eps = eps
        self.weight = scope.declare_tensor("weight", (size,), lambda stored: stored + weight_offset)
        self.lora = scope.declare_lora("norm", self.weight)

    def __call__(self, x: Tensor) -> Tensor:
        out = self.ops.rms_norm(x, self.weight.value, self.eps)
        if self.lora:
            self.lora.apply_rms_norm(out, x, self.eps)
        return out


class LayerNorm:
    """Normalization by the mean and the variance, with a weight and usually a bias."""

    def __init__(self, scope: ParamScope, size: int, eps: float, *, bias: bool = True) -> None:
        self.ops = scope.ops
        self.eps = eps
        self.weight = scope.declare_vector({"weight": size})
        self.bias = scope.declare_vector({"bias": size}) if bias else None

    @property
    def loaded_weights(self) -> NormWeights:
        return NormWeights(
            self.weight.value, self.bias.value if self.bias else self._zeros, self.eps
        )

    @cached_property
    def _zeros(self) -> Tensor:
        return torch.zeros_like(self.weight.value)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, *self.loaded_weights)
