"""The state and constants that the reference operations share."""

from collections.abc import Callable

import torch

from stoker.ops.interface.base import BaseOps
from stoker.ops.interface.card import Card
from stoker.pulse import Pulse

TORCH = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}
SLAB_FLOATS = 1 << 25  # Work is cut so that a temporary tensor stays about this small.
OPENING_SECONDS = 300  # For a driver to initialize, or for a group's ranks to connect.


class ReferenceBase(BaseOps):
    """The life cycle of a back end that computes with torch."""

    invariant = False
    numerics_version = 1

    def __init__(self, threads: int, device: Card | None = None) -> None:
        self.card = device or Card()
        self.description = "reference operations (slow, and not bit-exact across batches)"
        self.numerics = f"reference {self.card.name}"
        self.threads = threads
        self._tick: Callable[[], None] = lambda: None

    def seal(self) -> None:
        torch.set_num_threads(1)
        self.card.settle()

    def start(self, pulse: Pulse) -> None:
        torch.set_num_threads(self.threads)
        self._heartbeat = pulse
        self._tick = pulse.tick
