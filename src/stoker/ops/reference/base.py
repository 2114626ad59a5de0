"""What the reference operations share."""

from collections.abc import Callable

import torch

from stoker.ops.interface.base import BaseOps
from stoker.pulse import Pulse

TORCH = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}


class ReferenceBase(BaseOps):
    def __init__(self, threads: int) -> None:
        self.description = "reference operations (slow, and not bit-exact across batches)"
        self.numerics = "reference"
        self._threads = threads
        self._tick: Callable[[], None] = lambda: None

    def seal(self) -> None:
        torch.set_num_threads(1)

    def start(self, pulse: Pulse) -> None:
        torch.set_num_threads(self._threads)
        self._pulse, self._tick = pulse, pulse.tick
