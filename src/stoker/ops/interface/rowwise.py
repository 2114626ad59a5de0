"""Row-wise operations: norms, activations, gathers and rotary embeddings (RoPE)."""

from abc import abstractmethod
from typing import Literal

from torch import Tensor

from stoker.ops.interface.base import BaseOps

Activation = Literal["silu", "gelu", "sigmoid", "gelu_erf", "relu", "tanh"]


class RowwiseOps(BaseOps):
    """Operations in which an output row depends on one input row only."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """RMSNorm over each run of `len(weight)` values: a whole row, or each head."""

    @abstractmethod
    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor: ...

    @abstractmethod
    def activate(
        self, x: Tensor, activation: Activation, multiplier: Tensor | None = None
    ) -> Tensor:
        """Return `activation(x) * multiplier`. `gelu` is the tanh approximation.

        If `x` has one column, it is broadcast over the columns of `multiplier`.
        """

    @abstractmethod
    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    @abstractmethod
    def permute_columns(self, x: Tensor, perm: Tensor) -> Tensor:
        """Return `x[:, perm]`, which may leave columns out."""

    @abstractmethod
    def add(self, a: Tensor, b: Tensor) -> Tensor: ...

    @abstractmethod
    def index_select(self, x: Tensor, indices: Tensor) -> Tensor:
        """Return the rows `x[indices]`."""

    @abstractmethod
    def cos_sin(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        """Return RoPE's table: for each position, its cosines and then its sines, times `scale`."""

    @abstractmethod
    def apply_rope(
        self, x: Tensor, head_dim: int, rope_offset: int, cos_sin: Tensor, interleaved: bool
    ) -> Tensor:
        """Apply RoPE to each head, from `rope_offset` on. `x` may be overwritten.

        `interleaved` pairs neighbours, as GPT-J does. Otherwise it pairs halves, as GPT-NeoX does.
        """
