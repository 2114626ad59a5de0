"""The state and constants that the reference operations share."""

from collections.abc import Callable

import torch

from stoker.ipc.heartbeat import Heartbeat
from stoker.ops.interface.base import BaseOps
from stoker.ops.interface.device import Device

TORCH_DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "fp8": torch.float8_e4m3fn,
}
MAX_TEMP_FLOATS = 1 << 25  # Work is cut so that a temporary tensor stays about this small.
INIT_TIMEOUT_SECONDS = 300  # For a driver to initialize, or for a group's ranks to connect.


class ReferenceBase(BaseOps):
    """The life cycle of a back end that computes with torch."""

    batch_invariant = False
    numerics_version = 1

    def __init__(self, threads: int, device: Device | None = None) -> None:
        self.device = device or Device()
        self.description = "reference operations (slow, and not bit-exact across batches)"
        self.numerics = f"reference {self.device.name}"
        self.num_threads = threads
        self._tick: Callable[[], None] = lambda: None

    def finalize_weights(self) -> None:
        torch.set_num_threads(1)
        self.device.synchronize()

    def start(self, heartbeat: Heartbeat) -> None:
        torch.set_num_threads(self.num_threads)
        self._heartbeat = heartbeat
        self._tick = heartbeat.tick
