"""The one interface to devices. Each back end is imported only if it is chosen."""

import os
from functools import partial
from importlib.util import find_spec

import torch

from stoker import system
from stoker.config import DeviceConfig
from stoker.errors import UsageError
from stoker.ops.cards.accelerator import Accelerator, Facts
from stoker.ops.cards.cuda import CudaCard
from stoker.ops.cards.npu import NpuCard, import_torch_npu
from stoker.ops.cards.survey import survey
from stoker.ops.interface import Card, Ops
from stoker.ops.reference import ReferenceOps


def open_device(device: DeviceConfig, index: int = 0, needed: int = 1) -> Ops:
    """`index` is this rank's among the `needed` accelerators of this machine."""
    if device.cores is not None:
        if outside := sorted(set(device.cores) - system.allowed_cores()):
            raise UsageError(
                f"VLLM_CPU_OMP_THREADS_BIND names cores {outside}, which this process may not use.",
                f"It may use {sorted(system.allowed_cores())}.",
            )
        system.pin(device.cores)
    cores = len(device.cores or ()) or max(1, system.usable_cores() - device.reserved_cores)
    threads, kind = device.threads or cores, device.kind
    if kind == "auto":
        kind = "cpu" if device.kernels or device.memory else system.accelerator() or "cpu"
    if kind == "cuda":
        return _triton(_card(CudaCard, device, kind, index, needed), device)
    if kind == "npu":
        from stoker.ops.ascend import AscendOps

        if device.invariant:
            raise UsageError("An NPU has no batch-invariant kernels.", "Leave that setting out.")
        import_torch_npu()
        return AscendOps(_card(NpuCard, device, kind, index, needed), _native(None, threads))
    if device.kernels == "reference":
        return ReferenceOps(threads)
    if device.kernels == "triton":
        os.environ["TRITON_INTERPRET"] = "1"
        return _triton(Card(), device)
    return _native(device.kernels, threads)


def _card(
    make: type[Accelerator], device: DeviceConfig, kind: str, index: int, needed: int
) -> Accelerator:
    if device.memory:
        return make(torch.device(kind, index), Facts("not here", device.memory, device.memory))
    return make(torch.device(kind, index), survey(kind, partial(make.survey, index, needed)))


def _triton(card: Card, device: DeviceConfig) -> Ops:
    if not find_spec("triton"):
        raise UsageError("Triton is not installed.", "Run: pip install 'stoker[gpu]'")
    from stoker.ops.gpu import GpuOps

    return GpuOps(card, invariant=device.invariant)


def _native(kernels: str | None, threads: int) -> Ops:
    from stoker.ops import _kernels
    from stoker.ops.cpu import CpuOps

    supported = _kernels.supported()
    if kernels not in (None, *supported):
        raise UsageError(
            f"STOKER_CPU_KERNELS is {kernels}, which this processor cannot run.",
            f"Unset it, or choose from {', '.join(supported)} and reference.",
        )
    return CpuOps(kernels or supported[0], threads)
