"""The operations that models are written in, and the choice of a back end for them.

`interface` declares the operations. `cpu` (C++), `gpu` (Triton), `reference` (plain torch) and
`ascend` implement them. Those with heavy imports are imported only when chosen.
"""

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


def open_device(config: DeviceConfig, index: int = 0, num_devices: int = 1) -> Ops:
    """Create the back end that `config` selects.

    This rank uses accelerator `index`, of the `num_devices` that this machine's ranks need.
    """
    if config.cores is not None:
        if outside := sorted(set(config.cores) - system.allowed_cores()):
            raise UsageError(
                f"VLLM_CPU_OMP_THREADS_BIND names cores {outside}, which this process may not use.",
                f"It may use {sorted(system.allowed_cores())}.",
            )
        system.pin(config.cores)
    cores = len(config.cores or ()) or max(1, system.usable_cores() - config.reserved_cores)
    threads = config.threads or cores
    kind = config.kind
    if kind == "auto":
        detected = None if config.kernels or config.memory else system.accelerator()
        kind = detected or "cpu"
    if kind == "cuda":
        gpu = _card(CudaCard, config, kind, index, num_devices)
        return _make_triton_ops(gpu, config)
    if kind == "npu":
        from stoker.ops.ascend import AscendOps

        if config.invariant:
            raise UsageError("An NPU has no batch-invariant kernels.", "Turn batch invariance off.")
        import_torch_npu()
        npu = _card(NpuCard, config, kind, index, num_devices)
        return AscendOps(npu, _native(None, threads))
    if config.kernels == "reference":
        return ReferenceOps(threads)
    if config.kernels == "triton":
        os.environ["TRITON_INTERPRET"] = "1"
        return _make_triton_ops(Card(), config)
    return _native(config.kernels, threads)


def _card(
    device_class: type[Accelerator], config: DeviceConfig, kind: str, index: int, num_devices: int
) -> Accelerator:
    """Probe the accelerator, or assume one if --device-memory describes another machine's."""
    if config.memory:
        return device_class(
            torch.device(kind, index), Facts("not here", config.memory, config.memory)
        )
    return device_class(
        torch.device(kind, index), survey(kind, partial(device_class.survey, index, num_devices))
    )


def _make_triton_ops(device: Card, config: DeviceConfig) -> Ops:
    if not find_spec("triton"):
        raise UsageError("Triton is not installed.", "Run: pip install 'stoker[gpu]'")
    from stoker.ops.gpu import GpuOps

    return GpuOps(device, invariant=config.invariant)


def _native(kernels: str | None, threads: int) -> Ops:
    from stoker.ops import _kernels
    from stoker.ops.cpu import CpuOps

    supported = _kernels.supported_isas()
    if kernels not in (None, *supported):
        raise UsageError(
            f"STOKER_CPU_KERNELS is {kernels}, which this processor cannot run.",
            f"Unset it, or choose from {', '.join(supported)} and reference.",
        )
    return CpuOps(kernels or supported[0], threads)
