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
from stoker.ops.cards import ipc
from stoker.ops.cards.accelerator import Accelerator, Facts
from stoker.ops.interface.card import NO_DEADLINE

CPU_HINT = "Or pass --device cpu."
AMPERE = 80

# Every CUDA graph of this process, those whose capture failed too. None may be destroyed: torch
# asserts if a pool is used again after its last graph has gone, and in torch 2.13 a graph's
# destructor frees the stream's cuBLAS workspace, whose address the other graphs hold.
_graphs: list[Any] = []


class CudaCard(Accelerator):
    """A CUDA device. Eager steps and graphs share one stream, and all graphs one memory pool."""

    captures = True
    title = "GPU"
    visible = "CUDA_VISIBLE_DEVICES"
    monitor = "nvidia-smi"
    _graph_pool: Any = None

    @classmethod
    def survey(cls, index: int, needed: int) -> Facts:
        cuda: Any = torch.cuda
        if torch.version.cuda is None:
            raise UsageError(
                f"torch {torch.__version__} was built without CUDA, so it cannot use a GPU.",
                f"Install one with: pip install --force-reinstall torch. {CPU_HINT}",
            )
        try:
            cuda.init()
            if (count := cuda.device_count()) < needed:
                raise UsageError(
                    f"{needed} ranks need a GPU each, and {count} can be seen.",
                    f"Lower the parallel sizes, or name more in {cls.visible}.",
                )
            properties = cuda.get_device_properties(index)
            if (capability := 10 * properties.major + properties.minor) < AMPERE:
                raise UsageError(
                    f"GPU {index} ({properties.name}) has compute capability {capability / 10}, "
                    "and Stoker needs 8.0.",
                    f"Choose another with {cls.visible}. {CPU_HINT}",
                )
            cuda.set_device(index)
            free, total = cuda.mem_get_info(index)
            torch.ones(1, device=f"cuda:{index}").item()  # Fails if torch lacks this architecture.
        except RuntimeError as error:
            cause = str(error).strip().splitlines()[0].split(". ")[0].rstrip(".")
            raise UsageError(f"GPU {index} cannot be used: {cause}.", _remedy(cause)) from None
        _check_compiler()
        return Facts(properties.name, total, free, properties.multi_processor_count, capability)

    def open(self) -> None:
        if not self._opened:
            super().open()
            # The default stream cannot be captured. With one stream for eager steps and captures,
            # graphs reuse what eager steps have set up, such as cuBLAS's workspace.
            self._torch.set_stream(self._torch.Stream())
            self._graph_pool = self._torch.graph_pool_handle()

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Captures `step` in a CUDA graph, and returns the function that replays it."""
        graph = self._torch.CUDAGraph()
        _graphs.append(graph)
        self.settle()  # The allocator cannot give memory back during a capture.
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

    def collectives(self, store: Store, member: int, ranks: range, address: str) -> Any:
        nccl: Any = dist.ProcessGroupNCCL
        options = nccl.Options()
        options._timeout = NO_DEADLINE
        return nccl(store, member, len(ranks), options)

    def _export(self, count: int) -> tuple[Tensor, bytes]:
        address, handle = ipc.export(count)
        return self._tensor_at(address, count), handle

    def _import(self, handle: bytes, count: int) -> Tensor:
        return self._tensor_at(ipc.attach(handle), count)

    def _tensor_at(self, address: int, count: int) -> Tensor:
        """A uint8 tensor over device memory that torch did not allocate."""
        array = {"shape": (count,), "typestr": "|u1", "data": (address, False), "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=self.device)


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
