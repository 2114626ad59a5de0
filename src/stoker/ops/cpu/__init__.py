"""The CPU back end, on the C++ kernels of csrc/. Activations are float32 for any weights."""

from stoker.ops.cpu.experts import CpuExperts
from stoker.ops.cpu.groups import CpuGroups
from stoker.ops.cpu.layers import CpuLayers
from stoker.ops.cpu.matrices import CpuMatrices
from stoker.ops.cpu.mixing import CpuMixing
from stoker.ops.cpu.sampling import CpuSampling
from stoker.ops.interface import Ops


class CpuOps(CpuMatrices, CpuExperts, CpuLayers, CpuMixing, CpuSampling, CpuGroups, Ops):
    """All the operations on the C++ kernels."""
