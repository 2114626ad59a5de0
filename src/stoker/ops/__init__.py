"""The one interface to devices."""

from stoker import system
from stoker.config import DeviceConfig
from stoker.errors import UsageError
from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.interface import Ops
from stoker.ops.reference import ReferenceOps


def open_device(device: DeviceConfig) -> Ops:
    if device.cores is not None:
        if outside := sorted(set(device.cores) - system.allowed_cores()):
            raise UsageError(
                f"VLLM_CPU_OMP_THREADS_BIND names cores {outside}, which this process may not use.",
                f"It may use {sorted(system.allowed_cores())}.",
            )
        system.pin(device.cores)
    cores = len(device.cores or ()) or max(1, system.usable_cores() - device.reserved_cores)
    threads = device.threads or cores
    if device.kernels == "reference":
        return ReferenceOps(threads)
    supported = _kernels.supported()
    if device.kernels not in (None, *supported):
        raise UsageError(
            f"STOKER_CPU_KERNELS is {device.kernels}, which this processor cannot run.",
            f"Unset it, or choose from {', '.join(supported)} and reference.",
        )
    return CpuOps(device.kernels or supported[0], threads)
