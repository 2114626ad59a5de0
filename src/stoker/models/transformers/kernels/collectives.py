"""The kernels that only exchange values between ranks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.models.layers.all2all import combine, dispatch
from stoker.ops.interface import ForwardBatch
from stoker.weights.spec import ParamScope


class AllReduceKernel:
    """A sum over the tensor-parallel ranks."""

    def __init__(self, scope: ParamScope) -> None:
        self.parallel_state = scope.parallel_state

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        return (self.parallel_state.all_reduce(inputs[0], self),)


class DispatchKernel:
    """Gathers all replicas' rows, for experts that are spread over the replicas."""

    def __init__(self, scope: ParamScope, width: int) -> None:
        self.parallel_state = scope.parallel_state
        self.device = scope.ops.device
        self.width = width

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        return (dispatch(self.parallel_state, inputs[0], self),)

    def run_dummy_batch(self) -> Tensor:
        """Gather the rows of the other replicas, when this one has none."""
        no_rows = torch.empty(0, self.width, dtype=torch.float32, device=self.device.torch_device)
        return dispatch(self.parallel_state, no_rows, self)


class CombineKernel:
    """Sums those experts' results over all ranks, and keeps this replica's rows."""

    def __init__(self, scope: ParamScope) -> None:
        self.parallel_state = scope.parallel_state

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]:
        return (combine(self.parallel_state, inputs[0], self),)
