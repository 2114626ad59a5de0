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
from stoker.ops.devices.accelerator import Accelerator, DeviceInfo
from stoker.ops.devices.cuda import CudaDevice
from stoker.ops.devices.npu import NpuDevice, import_torch_npu
from stoker.ops.devices.probe import probe_in_subprocess
from stoker.ops.interface import Device, Ops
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
        system.set_cpu_affinity(config.cores)
    cores = len(config.cores or ()) or max(1, system.usable_cores() - config.num_reserved_cores)
    threads = config.num_threads or cores
    index += config.first_index
    num_devices += config.first_index
    kind = config.device_type
    if kind == "auto":
        detected = None if config.kernels or config.memory_bytes else system.accelerator()
        kind = detected or "cpu"
    if kind == "cuda":
        gpu = _make_accelerator(CudaDevice, config, kind, index, num_devices)
        return _make_triton_ops(gpu, config)
    if kind == "npu":
        from stoker.ops.ascend import AscendOps

        if config.batch_invariant:
            raise UsageError("An NPU has no batch-invariant kernels.", "Turn batch invariance off.")
        import_torch_npu()
        npu = _make_accelerator(NpuDevice, config, kind, index, num_devices)
        return AscendOps(npu, _make_cpu_ops(None, threads))
    if config.kernels == "reference":
        return ReferenceOps(threads)
    if config.kernels == "triton":
        os.environ["TRITON_INTERPRET"] = "1"
        return _make_triton_ops(Device(), config)
    return _make_cpu_ops(config.kernels, threads)


def _make_accelerator(
    device_class: type[Accelerator], config: DeviceConfig, kind: str, index: int, num_devices: int
) -> Accelerator:
    """Probe the accelerator, or assume one if --device-memory describes another machine's."""
    if config.memory_bytes:
        return device_class(
            torch.device(kind, index),
            DeviceInfo("not here", config.memory_bytes, config.memory_bytes),
        )
    return device_class(
        torch.device(kind, index),
        probe_in_subprocess(kind, partial(device_class.probe, index, num_devices)),
    )


def _make_triton_ops(device: Device, config: DeviceConfig) -> Ops:
    if not find_spec("triton"):
        raise UsageError("Triton is not installed.", "Run: pip install 'stoker[gpu]'")
    from stoker.ops.gpu import GpuOps

    return GpuOps(device, invariant=config.batch_invariant)


def _make_cpu_ops(kernels: str | None, threads: int) -> Ops:
    from stoker.ops.cpu import CpuOps
    from stoker.ops.cpu.self_check import choose_isa

    return CpuOps(choose_isa(kernels), threads)
