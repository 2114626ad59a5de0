"""A back end's life cycle: loading weights, starting in a worker, and capturing steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from stoker.config import Dtype
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops.interface.device import Device


class BaseOps(ABC):
    """What every back end has besides its operations."""

    description: str  # For the start-up log.
    # Two back ends that agree in the next three give the same bits.
    numerics: str  # The hardware, the libraries and the mode.
    numerics_version: (
        int  # Raised when a change to the back end's code changes the KV cache's bits.
    )
    uses_torch_kernels = True  # If so, the torch versions must match too.
    batch_invariant = True  # Whether a row's bits are the same in any batch.
    device = Device()
    num_threads: int  # On the host.
    # Whether batches are padded to a few captured sizes. A padding row has no id and no position.
    pads_batches = False

    def activation_dtype(self, dtype: Dtype) -> torch.dtype:
        """The type of the activations, for a model of this dtype."""
        return torch.float32

    @abstractmethod
    def finalize_weights(self) -> None:
        """End loading: protect the weights, and stop all threads so that the process can fork."""

    def release_weights(self) -> None:
        """Free the memory of all matrices, whose handles are gone, and get ready to load again."""
        return

    @abstractmethod
    def start(self, heartbeat: Heartbeat) -> None:
        """Get ready to run steps. The heartbeat must advance during even the longest operation."""

    def capture(self, step: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """Run `step`, and return its result and a function that replays it on the same buffers.

        As under CUDA graph capture, `step` may use nothing but these operations and tensor views. A
        result is valid until the next step.
        """
        return step(), step
