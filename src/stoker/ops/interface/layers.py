"""Operations in which each row depends only on itself."""

from abc import abstractmethod
from typing import Literal

from torch import Tensor

from stoker.ops.interface.base import BaseOps

Activation = Literal["silu", "gelu", "sigmoid"]


class LayerOps(BaseOps):
    @abstractmethod
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """Normalise each run of `len(gain)` values by itself: a whole row, or each head."""

    @abstractmethod
    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        """GELU is the tanh form. A row of one value multiplies a whole row of `times`."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    @abstractmethod
    def columns(self, x: Tensor, order: Tensor) -> Tensor: ...

    @abstractmethod
    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    @abstractmethod
    def take(self, x: Tensor, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """For each position, its scaled cosines and then its sines."""

    @abstractmethod
    def rotate(
        self, x: Tensor, head_dim: int, skip: int, angles: Tensor, interleaved: bool
    ) -> Tensor:
        """Turn the pairs that follow `skip` values of each head. `x` may be overwritten."""
