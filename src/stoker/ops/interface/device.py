"""The device that holds tensors: memory, transfers, streams and graphs.

`Device` itself is the CPU, where transfers do nothing. ops/devices has the accelerators.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, Generic, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from stoker import system

T = TypeVar("T")

# Effectively no timeout: the supervisor ends a stuck collective much sooner, and can tell which
# rank is at fault.
COLLECTIVE_TIMEOUT = timedelta(days=1)


class PendingCopy(NamedTuple, Generic[T]):
    """A device-to-host copy that may not have finished."""

    is_ready: Callable[[], bool]
    wait: Callable[[], T]

    @staticmethod
    def completed(value: T) -> "PendingCopy[T]":
        return PendingCopy(lambda: True, lambda: value)


class Device:
    """The CPU as a device, and the base class of accelerators."""

    is_host = True
    supports_graphs = False  # Whether `capture_graph` makes a real graph, such as a CUDA graph.
    torch_device = torch.device("cpu")
    runtime_bytes = 400 << 20  # Fixed overhead: the interpreters, torch and the tokenizer.
    name = "cpu"
    num_compute_units = 1  # How many kernel programs run at once: a GPU's SMs.
    compute_capability = 0  # NVIDIA's, such as 90.

    def open(self) -> None:
        """Initialize the device in this process. A child forked afterwards cannot use it."""

    def allocate(self, num_bytes: int) -> Tensor:
        """Uninitialized device memory, as uint8."""
        return torch.frombuffer(
            system.reserve_memory(num_bytes), dtype=torch.uint8, count=num_bytes
        )

    def allocate_shared(self, num_bytes: int) -> Tensor:
        """Uninitialized device memory for weights or the KV cache, which may outlive a worker."""
        return self.allocate(num_bytes)

    def upload(self, host: Tensor, into: Tensor | None = None) -> Tensor:
        """Copy a host tensor to the device, in order with the operations on the current stream.

        `host` may be reused at once, unless it is itself the result, as it is on the CPU.
        """
        return host if into is None else into.copy_(host)

    def download(self, x: Tensor) -> PendingCopy[Tensor]:
        """Start a copy to the host, in order with the operations on the current stream."""
        return PendingCopy.completed(x)

    def copy_stream(self) -> AbstractContextManager[None]:
        """Put this thread's work on a stream of its own, so that it overlaps with steps."""
        return nullcontext()

    def upload_on_copy_stream(self, host: Tensor) -> Tensor:
        """Upload on the copy stream. Later work on the current stream waits for it."""
        return host

    def download_on_copy_stream(self, x: Tensor) -> PendingCopy[Tensor]:
        """Download on the copy stream. Nothing may write to `x` afterwards."""
        return PendingCopy.completed(x)

    def record_event(self) -> Callable[[], None]:
        """Return a function that waits for the work that is now on the current stream."""
        return lambda: None

    def synchronize(self) -> None:
        """Wait for all work on the device, and release the allocator's unused memory."""

    def capture_graph(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Capture `step` in a graph without running it, and return a function that replays it.

        `step` must have run before, as a warm-up.
        """
        return step

    def create_process_group(
        self, store: Store, rank_in_group: int, ranks: range, address: str
    ) -> Any:
        """Create this device's torch.distributed back end, which on the CPU is gloo."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout = COLLECTIVE_TIMEOUT
        options._threads = 1
        return gloo(store, rank_in_group, len(ranks), options)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError)
