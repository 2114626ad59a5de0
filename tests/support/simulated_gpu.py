"""A simulated GPU in host memory, which enforces the rules of a real one.

It cannot be used by a fork of a process that has opened it. Its new memory is full of NaNs. Its
graphs run no Python: they repeat the recorded calls, on the same memory and with the same numbers.
"""

import mmap
import os
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import stoker.ops
from stoker.ops import _kernels
from stoker.ops.devices import communicator
from stoker.ops.devices.accelerator import Accelerator, DeviceInfo, IpcUnavailable
from stoker.ops.gpu.base import GpuBase
from stoker.ops.reference import ReferenceOps

ON_GPU = bool(os.environ.get("ON_GPU"))
TOTAL_BYTES = 8 << 30
NEEDS_THE_HOST = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.lift_fresh.default)


class GraphRecorder(TorchDispatchMode):
    """Records torch's calls during a capture, for the replay to repeat."""

    current = None

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function not in NEEDS_THE_HOST, f"{function} cannot be captured"
        results = function(*args, **kwargs or {})

        def again():
            fresh = function(*args, **kwargs or {})
            for old, new in zip(tree_leaves(results), tree_leaves(fresh), strict=True):
                old.copy_(new)

        if not (function.is_view or "empty" in str(function)):
            self.calls.append(again)
        return results


def capturable(call):
    """Wraps `call` so that during a capture it is recorded, and not run."""

    def run(*args, **kwargs):
        if GraphRecorder.current is None:
            return call(*args, **kwargs)
        return GraphRecorder.current.calls.append(lambda: call(*args, **kwargs))

    return run


class SimulatedGpu(Accelerator):
    """The simulated device. The file that FREE_FILE names may set its free bytes.

    `sharing` is "works", or the end at which IPC fails: "exporter" or "importer".
    """

    supports_graphs, display_name, visible_devices_variable, smi_command = (
        True,
        "GPU",
        "CUDA_VISIBLE_DEVICES",
        "nvidia-smi",
    )
    runtime_bytes = context_bytes = 1 << 20

    def __init__(self, sharing="works"):
        super().__init__(
            torch.device("cpu", 0),
            DeviceInfo("simulated", TOTAL_BYTES, self._free_bytes(), num_compute_units=4),
        )
        self.torch_device, self.sharing, self.user = torch.device("cpu"), sharing, None

    def open(self):
        assert self.user in (None, os.getpid()), "its parent had opened the device"
        self.user = os.getpid()

    def allocate(self, num_bytes):
        return (
            super().allocate(num_bytes).fill_(255)
            if num_bytes < 1 << 28
            else super().allocate(num_bytes)
        )

    def upload(self, host, into=None):
        self.open()
        assert GraphRecorder.current is None, "a copy from the host cannot be captured"
        return super().upload(host, into)

    def synchronize(self):
        self.open()

    def capture_graph(self, step):
        with GraphRecorder() as recorder:
            GraphRecorder.current = recorder
            try:
                result = step()
            finally:
                GraphRecorder.current = None

        def replay():
            for call in recorder.calls:
                call()
            return result

        return replay

    def _free_bytes(self):
        path = os.environ.get("FREE_FILE")
        return int(Path(path).read_text() or 0) if path else TOTAL_BYTES

    def _allocate_pinned(self, shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def _pass_between_streams(self, x, maker, user):
        pass

    def _allocate_exported(self, num_bytes):
        if self.sharing == "exporter":
            raise IpcUnavailable("not supported")
        os.ftruncate(file := os.memfd_create("weights"), num_bytes)
        memory = torch.frombuffer(mmap.mmap(file, num_bytes), dtype=torch.uint8)
        return memory, f"/proc/{os.getpid()}/fd/{file}".encode()

    def _map_imported(self, handle, num_bytes):
        if self.sharing == "importer":
            raise IpcUnavailable("invalid handle")
        with open(handle, "r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), num_bytes), dtype=torch.uint8)


def start_the_driver():
    raise AssertionError("torch.cuda.is_available() starts the driver, which forks then cannot use")


def simulate(patch, sharing="works"):
    """Makes Stoker find the simulated GPU. `patch` is `setattr`, or monkeypatch's."""
    patch(torch.cuda, "is_available", start_the_driver)
    patch(stoker.ops, "_make_accelerator", lambda *_: SimulatedGpu(sharing))
    patch(stoker.ops, "import_torch_npu", lambda: None)
    if not hasattr(_kernels, "supported_isas"):  # `make gpu-check` builds nothing.
        patch(stoker.ops, "_make_cpu_ops", lambda *_: ReferenceOps(1))
    patch(GpuBase, "launch", capturable(GpuBase.launch))
    patch(communicator, "_run_on_current_stream", capturable(communicator._run_on_current_stream))
