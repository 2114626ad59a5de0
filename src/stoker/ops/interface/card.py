"""Where tensors live, and how they get there. This class is the host, where they already are."""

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

# For a collective. The supervisor ends a wait long before this, and knows whom to blame.
NO_DEADLINE = timedelta(days=1)


class Copy(NamedTuple, Generic[T]):
    """Something on its way to the host."""

    ready: Callable[[], bool]
    wait: Callable[[], T]

    @staticmethod
    def done(value: T) -> "Copy[T]":
        return Copy(lambda: True, lambda: value)


class Card:
    is_host = True
    captures = False  # Whether it has graphs.
    device = torch.device("cpu")
    runtime_bytes = 400 << 20  # The interpreters, torch and the tokenizer.
    name = "cpu"
    cores = 1  # Programs that fill it.
    capability = 0  # NVIDIA's, such as 90.

    def open(self) -> None:
        """This process is going to use it. After that it cannot hand the card to a fork."""

    def allocate(self, count: int) -> Tensor:
        """Bytes of any value."""
        return torch.frombuffer(system.reserve(count), dtype=torch.uint8, count=count)

    def weights(self, count: int) -> Tensor:
        """Likewise, for what may outlive a worker."""
        return self.allocate(count)

    def upload(self, host: Tensor, into: Tensor | None = None) -> Tensor:
        """In turn with the operations. `host` may be reused at once, unless it is the result."""
        return host if into is None else into.copy_(host)

    def download(self, x: Tensor) -> Copy[Tensor]:
        return Copy.done(x)

    def aside(self) -> AbstractContextManager[None]:
        """This thread's work in the block does not queue behind steps, nor they behind it."""
        return nullcontext()

    def upload_aside(self, host: Tensor) -> Tensor:
        return host

    def download_aside(self, x: Tensor) -> Copy[Tensor]:
        """Nothing may write to `x` again."""
        return Copy.done(x)

    def settle(self) -> None:
        """Wait for all its work, and give back the memory that is not in use."""

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A way to run `step`, which has run before. Capturing runs nothing."""
        return step

    def collectives(self, store: Store, member: int, ranks: range, address: str) -> Any:
        """A back end of torch.distributed."""
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname=address)]
        options._timeout, options._threads = NO_DEADLINE, 1
        return gloo(store, member, len(ranks), options)

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError)
