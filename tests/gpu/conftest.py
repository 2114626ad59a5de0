"""Fixtures for tests that run on a GPU under `make gpu-check`, or else on Triton's interpreter."""

import dataclasses
import os

import pytest
import torch
from torch.utils._pytree import tree_map_only

from stoker.config import DeviceConfig
from stoker.ipc.heartbeat import Heartbeat
from stoker.ops import open_device
from stoker.ops.interface import EncoderAttentionSpec, EncoderBatch, ForwardBatch, GatedDeltaWeights
from stoker.ops.reference import ReferenceOps
from tests.support.simulated_gpu import ON_GPU, simulate

# The interpreter's matmuls in bfloat16 are wrong.
DTYPES = [pytest.param("float32", marks=pytest.mark.full), "float16"]
if ON_GPU:
    DTYPES.append("bfloat16")

# These need no GPU, and fake tensors would start its driver. GPU_CHECK is set in a rehearsal too.
if ON_GPU or os.environ.get("GPU_CHECK"):
    collect_ignore = ["test_check.py", "test_meta_device.py"]


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    torch.manual_seed(0)
    if ON_GPU:
        # A library such as transformers may start the driver without initializing torch, and the
        # probe's fork could then not use it. With torch initialized, the probe does not fork.
        torch.cuda.init()
    else:
        simulate(monkeypatch.setattr)


class HostTensorOps:
    """The GPU's operations, taking and returning host tensors. Caches and weights stay put."""

    def __init__(self, *, invariant=False):
        self.ops = open_device(DeviceConfig(device_type="cuda", batch_invariant=invariant))
        self.ops.device.open()
        self.ops.start(Heartbeat())

    def __getattr__(self, name):
        def call(*arguments):
            moved = arguments if name.startswith("load_") else list(map(self.to_device, arguments))
            result = getattr(self.ops, name)(*moved)
            self.ops.device.synchronize()
            if name == "sample":
                arguments[0].copy_(moved[0])
            plain = isinstance(result, torch.Tensor) or type(result) is tuple
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, result) if plain else result

        return call

    def take_fp8_as_bytes(self, as_bytes):
        """Selects the path of a GPU without FP8 support, or of one with it."""
        device = self.ops.device
        device.compute_capability = 80 if as_bytes else device.compute_capability or 90

    def to_device(self, value):
        def move(x):
            moved = torch.empty_strided(
                x.shape, x.stride(), dtype=x.dtype, device=self.ops.device.torch_device
            )
            return moved.copy_(x)

        if isinstance(value, ForwardBatch):
            names = (
                "input_ids",
                "positions",
                "last_visible",
                "query_start_loc",
                "block_tables",
                "state_slots",
            )
            moved = {
                name: tree_map_only(torch.Tensor, move, getattr(value, name)) for name in names
            }
            return dataclasses.replace(value, **moved, shared={})
        if isinstance(
            value, torch.Tensor | GatedDeltaWeights | EncoderAttentionSpec | EncoderBatch
        ):
            return tree_map_only(torch.Tensor, move, value)
        return value


@pytest.fixture
def ops(gpu):
    return HostTensorOps()


@pytest.fixture
def invariant(gpu):
    return HostTensorOps(invariant=True)


@pytest.fixture
def reference():
    return ReferenceOps(1)


@pytest.fixture(params=DTYPES)
def dtype(request):
    return request.param


@pytest.fixture
def cast(dtype):
    return lambda x: x.to(getattr(torch, dtype))


@pytest.fixture
def close(dtype):
    """To the reference's float32, within a few roundings of the largest value."""
    step = {"float32": 2**-19, "float16": 2**-10, "bfloat16": 2**-7}[dtype]

    def check(ours, theirs):
        assert ours.shape == theirs.shape
        assert (ours.float() - theirs).abs().max() <= 2 * step * theirs.abs().max()

    return check
