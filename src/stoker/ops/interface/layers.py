"""Row-wise operations: norms, activations, gathers and rotary embeddings (RoPE)."""

from abc import abstractmethod
from typing import Literal

from torch import Tensor

from stoker.ops.interface.base import BaseOps

Activation = Literal["silu", "gelu", "sigmoid"]


class LayerOps(BaseOps):
    """Operations in which an output row depends on one input row only."""

    @abstractmethod
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        """RMSNorm over each run of `len(weight)` values: a whole row, or each head."""

    @abstractmethod
    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        """Return `activation(x) * multiplier`. GELU is the tanh approximation.

        If `x` has one column, it is broadcast over the columns of `multiplier`.
        """

    @abstractmethod
    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    @abstractmethod
    def columns(self, x: Tensor, order: Tensor) -> Tensor:
        """Return `x[:, perm]`."""

    @abstractmethod
    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    @abstractmethod
    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        """Return the rows `x[indices]`."""

    @abstractmethod
    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        """Return RoPE's table: for each position, its cosines and then its sines, times `scale`."""

    @abstractmethod
    def rotate(
        self, x: Tensor, head_dim: int, skip: int, angles: Tensor, interleaved: bool
    ) -> Tensor:
        """Apply RoPE to each head, from `rope_offset` on. `x` may be overwritten.

        `interleaved` pairs neighbours, as GPT-J does. Otherwise it pairs halves, as GPT-NeoX does.
        """
