"""A device's life, from loading to stepping."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from stoker.config import Dtype
from stoker.ops.interface.card import Card
from stoker.pulse import Pulse


class BaseOps(ABC):
    description: str
    # Two devices that agree in these give the same bits.
    numerics: str  # The hardware, the libraries and the mode.
    numerics_version: int  # Raised when a change to the back end's code changes a cached bit.
    uses_torch_kernels = True  # If so, they must also have the same torch.
    card = Card()
    threads: int  # On the host.
    pads = False  # Recorded steps come in a few sizes. A spare row has no id and no position.

    def floats(self, dtype: Dtype) -> torch.dtype:
        """The type of the activations of such a model."""
        return torch.float32

    @abstractmethod
    def seal(self) -> None:
        """The weights are complete. Protect them, and leave no thread, so that we can fork."""

    @abstractmethod
    def start(self, pulse: Pulse) -> None:
        """Get ready to step. The pulse must move during even the longest operation."""

    def record(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Run `step`, and return its result and a way to run it again on the same buffers.

        It may use nothing but these operations and views. A result lasts until the next step.
        """
        return step(), step
