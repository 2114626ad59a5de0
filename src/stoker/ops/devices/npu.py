"""An Ascend NPU, through torch_npu."""

from importlib import import_module
from typing import Any

import torch
from torch._C._distributed_c10d import Store

from stoker.errors import UsageError
from stoker.ops.devices.accelerator import Accelerator, DeviceInfo
from stoker.ops.interface.device import COLLECTIVE_TIMEOUT


class NpuDevice(Accelerator):
    """An Ascend device. It has no graphs, and cannot share memory between processes."""

    runtime_bytes = 4 << 30  # The reference operations make large temporaries.
    context_bytes = 4 << 30  # The firmware keeps about 3 GiB of an idle NPU.
    display_name = "NPU"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    smi_command = "npu-smi info"

    @classmethod
    def probe(cls, index: int, num_needed: int) -> DeviceInfo:
        npu = import_torch_npu().npu
        try:
            if (count := npu.device_count()) < num_needed:
                raise UsageError(
                    f"{num_needed} NPUs are needed, one for each rank, and {count} can be seen.",
                    f"Check the parallel sizes and {cls.visible_devices_variable}. Or pass "
                    "--device cpu.",
                )
            npu.set_device(index)
            free, total = npu.mem_get_info(index)
            torch.ones(1, device=f"npu:{index}").item()
        except RuntimeError as error:
            raise UsageError(
                f"NPU {index} cannot be used: {str(error).strip().splitlines()[0].rstrip('.')}.",
                "Check npu-smi info, and that CANN's version suits torch_npu's.",
            ) from None
        return DeviceInfo(npu.get_device_name(index), total, free)

    def open(self) -> None:
        if not self._opened:
            super().open()
            # With JIT compilation on, each new shape may be compiled.
            self._torch.set_compile_mode(jit_compile=False)

    def create_process_group(
        self, store: Store, rank_in_group: int, ranks: range, address: str
    ) -> Any:
        hccl = import_torch_npu()._C._distributed_c10d.ProcessGroupHCCL
        options = hccl.Options()
        options._timeout, options.group_id = (
            COLLECTIVE_TIMEOUT,
            f"stoker_{ranks.start}_{ranks.stop}",
        )
        return hccl(store, rank_in_group, len(ranks), options)

    def is_out_of_memory(self, error: Exception) -> bool:
        return super().is_out_of_memory(error) or "NPU out of memory" in str(error)


def import_torch_npu() -> Any:
    """Imports torch_npu, or raises UsageError with how to install it."""
    try:
        return import_module("torch_npu")
    except (ImportError, OSError) as error:
        raise UsageError(
            f"An NPU needs torch_npu, which cannot be imported: {str(error).splitlines()[0]}.",
            f"Install the one for torch {torch.__version__}, and source CANN's set_env.sh. "
            "Or pass --device cpu.",
        ) from None
