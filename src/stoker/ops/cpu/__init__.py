"""The operations on our own kernels. Activations are float32, whatever the weights are."""

from stoker.ops.cpu.experts import CpuExperts
from stoker.ops.cpu.groups import CpuGroups
from stoker.ops.cpu.layers import CpuLayers
from stoker.ops.cpu.matrices import CpuMatrices
from stoker.ops.cpu.mixing import CpuMixing
from stoker.ops.cpu.sampling import CpuSampling
from stoker.ops.interface import Ops


class CpuOps(CpuMatrices, CpuExperts, CpuLayers, CpuMixing, CpuSampling, CpuGroups, Ops):
    pass
