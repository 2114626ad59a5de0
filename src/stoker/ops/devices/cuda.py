"""An NVIDIA GPU: start-up checks, CUDA graph capture, NCCL and CUDA IPC."""

import gc
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Store

from stoker.errors import UsageError
from stoker.ops.devices import cuda_ipc
from stoker.ops.devices.accelerator import Accelerator, DeviceInfo
from stoker.ops.interface.device import COLLECTIVE_TIMEOUT

CPU_HINT = "Or pass --device cpu."
AMPERE = 80

# Every CUDA graph of this process, those whose capture failed too. None may be destroyed: torch
# asserts if a pool is used again after its last graph has gone, and in torch 2.13 a graph's
# destructor frees the stream's cuBLAS workspace, whose address the other graphs hold.
_graphs: list[Any] = []


class CudaDevice(Accelerator):
    """A CUDA device. Eager steps and graphs share one stream, and all graphs one memory pool."""

    supports_graphs = True
    display_name = "GPU"
    visible_devices_variable = "CUDA_VISIBLE_DEVICES"
    smi_command = "nvidia-smi"
    _graph_pool: Any = None

    @classmethod
    def probe(cls, index: int, num_needed: int) -> DeviceInfo:
        cuda: Any = torch.cuda
        if torch.version.cuda is None:
            raise UsageError(
                f"torch {torch.__version__} was built without CUDA, so it cannot use a GPU.",
                f"Install one with: pip install --force-reinstall torch. {CPU_HINT}",
            )
        try:
            cuda.init()
            if (count := cuda.device_count()) < num_needed:
                raise UsageError(
                    f"{num_needed} ranks need a GPU each, and {count} can be seen.",
                    f"Lower the parallel sizes, or name more in {cls.visible_devices_variable}.",
                )
            properties = cuda.get_device_properties(index)
            if (capability := 10 * properties.major + properties.minor) < AMPERE:
                raise UsageError(
                    f"GPU {index} ({properties.name}) has compute capability {capability / 10}, "
                    "and Stoker needs 8.0.",
                    f"Choose another with {cls.visible_devices_variable}. {CPU_HINT}",
                )
            cuda.set_device(index)
            free, total = cuda.mem_get_info(index)
            torch.ones(1, device=f"cuda:{index}").item()  # Fails if torch lacks this architecture.
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0].split(". ")[0].rstrip(".")
            raise UsageError(f"GPU {index} cannot be used: {cause}.", _remedy(cause)) from None
        _check_compiler()
        return DeviceInfo(
            properties.name, total, free, properties.multi_processor_count, capability
        )

    def open(self) -> None:
        if not self._opened:
            super().open()
            # The default stream cannot be captured. With one stream for eager steps and captures,
            # graphs reuse what eager steps have set up, such as cuBLAS's workspace.
            self._torch.set_stream(self._torch.Stream())
            self._graph_pool = self._torch.graph_pool_handle()

    def capture_graph(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Captures `step` in a CUDA graph, and returns the function that replays it."""
        graph = self._torch.CUDAGraph()
        _graphs.append(graph)
        self.synchronize()  # The allocator cannot give memory back during a capture.
        # NCCL's watchdog asks about events from its own thread, which the default mode forbids.
        graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
        gc.disable()  # Freeing pinned memory would call the driver too.
        try:
            result = step()
        finally:
            gc.enable()
            graph.capture_end()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def create_process_group(
        self, store: Store, rank_in_group: int, ranks: range, address: str
    ) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = COLLECTIVE_TIMEOUT
        return nccl(store, rank_in_group, len(ranks), options)

    def _allocate_exported(self, num_bytes: int) -> tuple[Tensor, bytes]:
        address, handle = cuda_ipc.allocate_exported(num_bytes)
        return self._tensor_at(address, num_bytes), handle

    def _map_imported(self, handle: bytes, num_bytes: int) -> Tensor:
        return self._tensor_at(cuda_ipc.open_handle(handle), num_bytes)

    def _tensor_at(self, address: int, num_bytes: int) -> Tensor:
        """A uint8 tensor over device memory that torch did not allocate."""
        array = {"shape": (num_bytes,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=array), device=self.torch_device
        )


def _remedy(cause: str) -> str:
    """What the operator should do about this error from the CUDA driver."""
    if "out of memory" in cause or "busy" in cause:
        return "End what else uses it (nvidia-smi lists that), or choose another."
    if "No CUDA GPUs" in cause:
        return f"Check CUDA_VISIBLE_DEVICES, and a container's --gpus. {CPU_HINT}"
    return (
        f"This torch needs a driver and a GPU for CUDA {torch.version.cuda}: see what nvidia-smi "
        f"says, and update the driver or install a torch that was built for it. {CPU_HINT}"
    )


def _check_compiler() -> None:
    """Fails early if Triton could not build its kernel launchers."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (compiler and Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists()):
        raise UsageError(
            "Triton needs a C compiler and Python's headers, and one of them is missing.",
            "On Debian or Ubuntu, run: apt install gcc python3-dev",
        )
