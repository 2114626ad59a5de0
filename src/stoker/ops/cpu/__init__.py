"""The CPU back end, on the C++ kernels of csrc/. Activations are float32 for any weights."""

from stoker.ops.cpu.communicator import CpuCommunicators
from stoker.ops.cpu.encoder import CpuEncoder
from stoker.ops.cpu.lora import CpuLora
from stoker.ops.cpu.matmul import CpuMatrices
from stoker.ops.cpu.moe import CpuMoE
from stoker.ops.cpu.program import CpuProgram
from stoker.ops.cpu.recurrent import CpuRecurrent
from stoker.ops.cpu.rowwise import CpuRowwise
from stoker.ops.cpu.sampling import CpuSampling
from stoker.ops.interface import Ops


class CpuOps(
    CpuMatrices,
    CpuLora,
    CpuMoE,
    CpuRowwise,
    CpuEncoder,
    CpuProgram,
    CpuRecurrent,
    CpuSampling,
    CpuCommunicators,
    Ops,
):
    """All the operations on the C++ kernels."""
