"""The layers that run a graph's nodes. Each declares its weights and caches, and calls `ops`."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from stoker.ops.interface import ForwardBatch


class Kernel(Protocol):
    """One step of a stage. Its inputs and its results have a row for each token."""

    def __call__(self, inputs: list[Tensor], batch: ForwardBatch) -> Sequence[Tensor]: ...
