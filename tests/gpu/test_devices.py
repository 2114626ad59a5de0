"""Device discovery, CUDA IPC and pinned copies."""

import ctypes
import os
import subprocess
import time
from pathlib import Path

import pytest
import torch
import triton

from stoker import system
from stoker.config import Config, DeviceConfig, ModelConfig
from stoker.errors import StokerError, UsageError, WillNotFit
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops import open_device
from stoker.ops.devices import cuda, cuda_ipc
from stoker.ops.devices.accelerator import DeviceInfo, IpcUnavailable
from stoker.ops.devices.pinned_ring import PinnedRing
from stoker.ops.devices.probe import probe_in_subprocess
from stoker.ops.gpu import base
from stoker.worker import setup
from tests.support.server import fail_to_start
from tests.support.simulated_gpu import ON_GPU, TOTAL_BYTES

# The compiler holds these to the declarations in NVIDIA's header.
DRIVER = """
#include <cuda.h>
#include <string.h>
CUresult cuMemAlloc(CUdeviceptr *address, size_t count) {
  *address = (1ull << 46) + count;
  return count >> 40 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}
CUresult cuMemFree(CUdeviceptr address) { return CUDA_SUCCESS; }
CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
  memcpy(handle->reserved + sizeof *handle - 8, &address, 8);
  return address >> 39 & 1 ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}
CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned int flags) {
  memcpy(address, handle.reserved + sizeof handle - 8, 8);
  return *address && flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS ? 0 : CUDA_ERROR_INVALID_HANDLE;
}
CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused";
  return CUDA_SUCCESS;
}
"""


def test_memory_handles_fit_the_drivers_header(tmp_path, monkeypatch):
    headers, library = (
        Path(triton.__file__).parent / "backends/nvidia/include",
        tmp_path / "cuda.so",
    )
    command = ["cc", "-shared", "-fPIC", f"-I{headers}", "-o", library, "-xc", "-"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    monkeypatch.setattr(cuda_ipc, "_driver", lambda: ctypes.CDLL(str(library)))

    address, handle = cuda_ipc.allocate_exported((5 << 32) - 1)

    assert address == cuda_ipc.open_handle(handle) == (1 << 46) + (5 << 32)
    with pytest.raises(WillNotFit, match="out of memory"):
        cuda_ipc.allocate_exported(1 << 40)
    with pytest.raises(IpcUnavailable, match="cuIpcGetMemHandle: refused"):
        cuda_ipc.allocate_exported(1 << 39)
    with pytest.raises(IpcUnavailable, match="cuIpcOpenMemHandle"):
        cuda_ipc.open_handle(bytes(64))


def test_staged_bytes_are_not_overwritten_while_their_copy_is_queued(monkeypatch):
    """Here a copy runs only when someone waits for an event that was recorded after it."""
    queue, copy = [], torch.Tensor.copy_

    class Event:
        behind = ()

        def record(self):
            self.behind = list(queue)

        def synchronize(self):
            while queue and any(queue[0] is each for each in self.behind):
                copy(*queue.pop(0))

    def later(target, source, non_blocking=False):
        return queue.append((target, source)) if non_blocking else copy(target, source)

    monkeypatch.setattr(torch.Tensor, "copy_", later)
    staging = PinnedRing(torch.empty(4096, dtype=torch.uint8), [Event() for _ in range(4)])
    sent = [torch.randn(count) for count in (1, 200, 256, 3000, 7, 0, 255, 90) * 3]
    arrived = [torch.empty_like(x) for x in sent]
    for x, into in zip(sent, arrived, strict=True):
        staging.upload(x, into)
    assert queue
    (last := Event()).record()
    last.synchronize()
    assert all(map(torch.equal, sent, arrived))


@pytest.mark.parametrize(
    ("files", "variables", "kind"),
    [
        (["dev/nvidiactl"], {}, None),
        (["dev/nvidia3"], {}, "cuda"),
        (["dev/nvidia0"], {"CUDA_VISIBLE_DEVICES": "GPU-8932f937"}, "cuda"),
        (["dev/nvidia0"], {"CUDA_VISIBLE_DEVICES": ""}, None),
        (["dev/nvidia0", "dev/davinci7"], {"CUDA_VISIBLE_DEVICES": "-1"}, "npu"),
        (["usr/lib/wsl/lib/libcuda.so.1"], {}, "cuda"),
    ],
)
def test_an_accelerator_is_detected_unless_it_is_hidden(
    tmp_path, monkeypatch, files, variables, kind
):
    monkeypatch.setattr(os, "environ", variables)
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert system.accelerator(tmp_path) == kind


@pytest.mark.skipif(ON_GPU, reason="there is a GPU")
@pytest.mark.parametrize(
    ("kind", "words"), [("cuda", "Or pass --device cpu"), ("npu", "needs torch_npu")]
)
def test_a_device_that_cannot_be_used_is_refused_with_the_remedy(tiny, kind, words):
    status, log = fail_to_start(tiny(), "--device", kind)
    assert status == 2
    assert words in log
    assert "Traceback" not in log


def test_auto_takes_a_gpu_unless_the_cpus_kernels_are_named(monkeypatch):
    monkeypatch.setattr(system, "accelerator", lambda: "cuda")
    assert not open_device(DeviceConfig()).device.is_host
    assert open_device(DeviceConfig(kernels="reference")).device.is_host


@pytest.mark.skipif(ON_GPU, reason="the fault is the simulated GPU's")
def test_a_new_holder_waits_for_its_predecessors_memory_within_a_bound(tiny, tmp_path, monkeypatch):
    (free := tmp_path / "free").write_text("0")
    monkeypatch.setenv("FREE_FILE", str(free))
    config = Config(model=ModelConfig(name=""), device=DeviceConfig(device_type="cuda"))
    monkeypatch.setattr(setup, "MEMORY_RELEASE_SECONDS", 0.1)
    with pytest.raises(WillNotFit, match="free of 8"):
        setup.set_up_worker(config, [tiny()], wait_for_memory=True)

    monkeypatch.setattr(setup, "MEMORY_RELEASE_SECONDS", 60)
    monkeypatch.setattr(time, "sleep", lambda _: free.write_text(str(TOTAL_BYTES)))
    plan = setup.set_up_worker(config, [tiny()], wait_for_memory=True).plan
    assert plan.used_bytes == pytest.approx(0.92 * TOTAL_BYTES, rel=1e-3)


def test_a_probe_reports_device_info_an_error_or_its_own_death(monkeypatch):
    def too_old():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12040). Please"
        )

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", too_old)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    assert (
        probe_in_subprocess("cuda", lambda: DeviceInfo("gpu", 1 << 36, os.getpid())).free_bytes
        != os.getpid()
    )
    with pytest.raises(
        UsageError, match=r"version 12040\)\. This torch needs a driver .* CUDA 13\.0"
    ):
        probe_in_subprocess("cuda", lambda: cuda.CudaDevice.probe(0, 1))
    with pytest.raises(StokerError, match="died with status 3"):
        probe_in_subprocess("cuda", lambda: os._exit(3))


def test_a_compile_counts_as_progress_but_not_for_ever(ops, monkeypatch):
    class Kernel:
        def run(self, **_):
            assert not triton.knobs.runtime.jit_cache_hook(key="")  # Or Triton would skip it.
            for _ in range(2):
                time.sleep(0.9)
                counts.append(heartbeat.progress_ticks)

    monkeypatch.setattr(base, "COMPILE_TIMEOUT_SECONDS", 0.8)
    ops.start(heartbeat := Heartbeat())
    counts = []
    ops.ops.launch(Kernel(), (1,))
    assert 0 < counts[0] == counts[1]
