"""Mixture-of-experts (MoE) operations, and the batched matmul that also takes stacked weights."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stoker.ops.interface.base import BaseOps
from stoker.ops.interface.matrices import Matrix

Stack = Any  # Opaque: several matrices of one shape, in a back end's own layout.


class Routing(NamedTuple):
    """How a router selects each token's experts and weighs them."""

    chosen: int
    normalise: bool
    sigmoid: bool = False  # The scoring function: sigmoid, or else softmax.
    # Grouped top-k: experts come from the `topk_groups` groups whose two best score highest.
    groups: int = 1
    kept_groups: int = 1
    scale: float = 1.0


class ExpertOps(BaseOps):
    """Operations in which different rows use different weight matrices."""

    @abstractmethod
    def stack(self, matrices: Sequence[Matrix]) -> Stack:
        """Group matrices of one shape, without copying them."""

    @abstractmethod
    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Return each row's top-k expert ids and their weights.

        `bias` is the score correction bias: it affects the selection, but not the weights.
        """

    @abstractmethod
    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Stack,
        down: Stack,
        lowest: int = 0,
    ) -> Tensor:
        """Return the weighted sum of each row's experts, which are SiLU-gated MLPs.

        The stacks hold this rank's experts, from `first_expert` on. Other experts add nothing.
        """

    @abstractmethod
    def by_head(self, x: Tensor, heads: Stack) -> Tensor:
        """Batched matmul: multiply the start of head i of each row by matrix i."""
