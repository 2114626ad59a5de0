"""The lifetime of CUDA graphs, against a fake torch.cuda that keeps torch's rules."""

import gc
from collections import Counter
from unittest.mock import Mock

import pytest
import torch

from stoker.ops.devices import cuda
from stoker.ops.devices.accelerator import DeviceInfo
from stoker.ops.gpu import GpuOps


class FakeCuda:
    def __init__(self):
        self.live = Counter()  # Graphs by pool. A pool stays known after its last one.
        self.workspace = 0  # cuBLAS's, which moves when a graph's destructor frees it.
        self.graph_pool_handle = object
        self.set_device = self.set_stream = self.Stream = Mock()
        self.synchronize = self.empty_cache = Mock()

    def CUDAGraph(self):
        return Graph(self)


class Graph:
    def __init__(self, module):
        self.module, self.pool = module, None

    def capture_begin(self, pool, capture_error_mode):
        assert self.module.live.get(pool) != 0, "use_count > 0"
        self.module.live[pool] += 1
        self.pool = pool

    def capture_end(self):
        self.workspace = self.module.workspace

    def replay(self):
        assert self.workspace == self.module.workspace, "the workspace was freed"

    def __del__(self):
        if self.pool:
            self.module.live[self.pool] -= 1
            self.module.workspace += 1


def open_gpu(module):
    device = cuda.CudaDevice(torch.device("cuda", 0), DeviceInfo("fake", 1 << 30, 1 << 30))
    device._torch = module
    device.open()
    return device


def run_out_of_memory_in_capture(device):
    step = Mock(side_effect=["eager", torch.OutOfMemoryError, "eager again"])
    result, again = GpuOps(device, invariant=False).capture(step)
    assert (result, again()) == ("eager", "eager again")


def drop_a_graph(device):
    device.capture_graph(lambda: "dropped")


@pytest.mark.parametrize("lose_a_graph", [drop_a_graph, run_out_of_memory_in_capture])
def test_the_pool_can_be_used_again_after_its_only_graph_is_lost(lose_a_graph):
    device = open_gpu(FakeCuda())
    lose_a_graph(device)
    gc.collect()
    assert device.capture_graph(lambda: "second")() == "second"


@pytest.mark.parametrize("lose_a_graph", [drop_a_graph, run_out_of_memory_in_capture])
def test_a_lost_graph_frees_nothing_that_earlier_graphs_use(lose_a_graph):
    device = open_gpu(FakeCuda())
    replay = device.capture_graph(lambda: "first")
    lose_a_graph(device)
    gc.collect()
    assert replay() == "first"


def test_graphs_outlive_their_device():
    """Torch hands out streams from a small pool, so two devices may share a workspace."""
    module = FakeCuda()
    replay = open_gpu(module).capture_graph(lambda: "first")
    drop_a_graph(open_gpu(module))
    gc.collect()
    assert replay() == "first"
