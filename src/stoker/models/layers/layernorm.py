"""RMSNorm and LayerNorm."""

from torch import Tensor

from stoker.weights.spec import ParamScope


class RMSNorm:
    """Root mean square normalization of each `size` values: a whole row, or each head.

    `weight_offset` is added to the stored weight at load time.
    """

    def __init__(self, scope: ParamScope, size: int, eps: float, weight_offset: float = 0) -> None:
        self.ops = scope.ops
        self.eps = eps
        self.weight = scope.declare_tensor("weight", (size,), lambda stored: stored + weight_offset)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.rms_norm(x, self.weight.value, self.eps)


class LayerNorm:
    """Normalization by the mean and the variance, with a weight and a bias."""

    def __init__(self, scope: ParamScope, size: int, eps: float) -> None:
        self.ops = scope.ops
        self.eps = eps
        self.weight = scope.declare_vector({"weight": size})
        self.bias = scope.declare_vector({"bias": size})

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.layer_norm(x, self.weight.value, self.bias.value, self.eps)
