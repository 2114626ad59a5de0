"""The GPU back end, on Triton kernels. What torch does in one kernel is left to the reference."""

from stoker.ops.gpu.attention import GpuAttention
from stoker.ops.gpu.encoder import GpuEncoder
from stoker.ops.gpu.lora import GpuLora
from stoker.ops.gpu.moe import GpuMoE
from stoker.ops.gpu.program import GpuProgram
from stoker.ops.gpu.recurrent import GpuRecurrent
from stoker.ops.gpu.sampling import GpuSampling
from stoker.ops.interface import Ops
from stoker.ops.reference.communicator import ReferenceCommunicators


class GpuOps(
    GpuLora,
    GpuMoE,
    GpuProgram,
    GpuAttention,
    GpuRecurrent,
    GpuSampling,
    GpuEncoder,
    ReferenceCommunicators,
    Ops,
):
    """All operations for an NVIDIA GPU, or for Triton's interpreter."""

    numerics_version = 2
