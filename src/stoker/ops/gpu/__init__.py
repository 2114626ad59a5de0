"""The operations on Triton kernels. What torch does in one kernel is left to the reference."""

from stoker.ops.gpu.experts import GpuExperts
from stoker.ops.gpu.mixing import GpuMixing
from stoker.ops.gpu.sampling import GpuSampling
from stoker.ops.interface import Ops
from stoker.ops.reference.groups import ReferenceGroups


class GpuOps(GpuExperts, GpuMixing, GpuSampling, ReferenceGroups, Ops):
    numerics_version = 1
