"""Mixture-of-experts (MoE) operations, and the batched matmul that also takes stacked weights."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stoker.ops.interface.base import BaseOps
from stoker.ops.interface.matmul import MatrixHandle

StackHandle = Any  # Opaque: several matrices of one shape, in a back end's own layout.


class RoutingConfig(NamedTuple):
    """How a router selects each token's experts and weighs them."""

    top_k: int
    renormalize: bool
    use_sigmoid: bool = False  # The scoring function: sigmoid, or else softmax.
    # Grouped top-k: experts come from the `topk_groups` groups whose two best score highest.
    num_expert_groups: int = 1
    topk_groups: int = 1
    routed_scaling_factor: float = 1.0


class MoEOps(BaseOps):
    """Operations in which different rows use different weight matrices."""

    @abstractmethod
    def stack_matrices(self, matrices: Sequence[MatrixHandle]) -> StackHandle:
        """Group matrices of one shape, without copying them."""

    @abstractmethod
    def select_experts(
        self, logits: Tensor, bias: Tensor | None, routing: RoutingConfig
    ) -> tuple[Tensor, Tensor]:
        """Return each row's top-k expert ids and their weights.

        `bias` is the score correction bias: it affects the selection, but not the weights.
        """

    @abstractmethod
    def fused_moe(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: StackHandle,
        down: StackHandle,
        first_expert: int = 0,
    ) -> Tensor:
        """Return the weighted sum of each row's experts, which are SiLU-gated MLPs.

        The stacks hold this rank's experts, from `first_expert` on. Other experts add nothing.
        """

    @abstractmethod
    def grouped_linear(
        self, x: Tensor, topk_ids: Tensor, experts: StackHandle, first_expert: int = 0
    ) -> Tensor:
        """Multiply each row by the matrix of each of its experts, and put the results side by side.

        A row of `x` is one input for all its experts, or one for each, side by side. The stack
        holds the experts from `first_expert` on, and any other expert gives zeros.
        """

    @abstractmethod
    def bmm(self, x: Tensor, heads: StackHandle) -> Tensor:
        """Batched matmul: multiply the start of head i of each row by matrix i."""
