"""Fixtures that run a test on each of this machine's instruction sets, and in each dtype."""

import pytest
import torch

from stoker.ops import _kernels
from stoker.ops.cpu import CpuOps
from stoker.ops.reference import ReferenceOps


@pytest.fixture(params=_kernels.supported_isas())
def isa(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def ops(isa):
    return CpuOps(isa, 2)


@pytest.fixture
def reference():
    return ReferenceOps(1)


@pytest.fixture(params=["bfloat16", "float16", "float32"])
def dtype(request):
    return request.param


@pytest.fixture
def rounding(isa, dtype):
    """The relative error of one multiplication. Only the bfloat16 dot rounds its inputs."""
    return 2**-8 if isa.endswith("_bf16") and dtype in ("bfloat16", "fp8") else 2**-20


@pytest.fixture
def matmul_rounding(ops, dtype, rounding):
    """The same in a matmul with weights, which AMX rounds too."""
    return 2**-8 if ops.multiplies_in_bfloat16 and dtype == "bfloat16" else rounding
