"""The kernel that only exchanges values between ranks."""

from collections.abc import Sequence

from torch import Tensor

from stoker.ops.interface import ForwardBatch
from stoker.weights.spec import ParamScope


class AllReduceKernel:
    """A sum over the tensor-parallel ranks."""

    def __init__(self, scope: ParamScope) -> None:
        self.parallel_state = scope.parallel_state

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        return (self.parallel_state.all_reduce(inputs[0], self),)
