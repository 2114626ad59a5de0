"""Products in which rows differ in the matrices that they take."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stoker.ops.interface.base import BaseOps
from stoker.ops.interface.matrices import Matrix

Stack = Any


class Routing(NamedTuple):
    chosen: int
    normalise: bool
    sigmoid: bool = False  # Or else softmax.
    groups: int = 1  # Experts are chosen from the groups whose best two score highest.
    kept_groups: int = 1
    scale: float = 1.0


class ExpertOps(BaseOps):
    @abstractmethod
    def stack(self, matrices: Sequence[Matrix]) -> Stack:
        """Refers to matrices of one shape, and copies none."""

    @abstractmethod
    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each row's experts and their weights. The bias sways the choice, and not the weights."""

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
        """The weighted sum of each row's gated MLPs, of those held here from `lowest`."""

    @abstractmethod
    def by_head(self, x: Tensor, heads: Stack) -> Tensor:
        """Each matrix times the start of one head of each row."""
