"""The GPU under test, and random data on it."""

from typing import Any

import torch
from torch import Tensor

from gpu_check.sizes import Sizes
from stoker.config import DeviceConfig
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops import open_device
from stoker.ops.gpu import GpuOps


def find_ops(sizes: Sizes, *, invariant: bool = False) -> GpuOps:
    """The GPU's operations, with CUDA not yet initialized. A rehearsal gets a simulated GPU."""
    if sizes.rehearsal:
        from tests.support.simulated_gpu import simulate

        simulate(setattr)
    ops = open_device(DeviceConfig(device_type="cuda", batch_invariant=invariant))
    assert isinstance(ops, GpuOps)
    return ops


class Bench:
    """An opened GPU with its operations, and the dtype and tolerance of a case."""

    def __init__(self, sizes: Sizes, *, invariant: bool = False) -> None:
        self.sizes = sizes
        self.ops = find_ops(sizes, invariant=invariant)
        self.device = self.ops.device
        self.dtype = getattr(torch, sizes.dtype)
        self.tolerance = 2 * torch.finfo(self.dtype).eps  # Of the largest value in a row.
        self.device.open()
        self.ops.start(Heartbeat())
        torch.manual_seed(0)

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device.torch_device)

    def ints(self, values: Any) -> Tensor:
        return self.device.upload(torch.as_tensor(values, dtype=torch.int32))
