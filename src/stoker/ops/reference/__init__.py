"""The operations in plain torch: the oracle for the kernels, and the back end without kernels.

Torch chooses its order of summation by shape, so results here depend slightly on the batch.
"""

from stoker.ops.interface import Ops
from stoker.ops.reference.communicator import ReferenceCommunicators
from stoker.ops.reference.encoder import ReferenceEncoder
from stoker.ops.reference.lora import ReferenceLora
from stoker.ops.reference.moe import ReferenceMoE
from stoker.ops.reference.program import ReferenceProgram
from stoker.ops.reference.recurrent import ReferenceRecurrent
from stoker.ops.reference.rowwise import ReferenceRowwise
from stoker.ops.reference.sampling import ReferenceSampling


class ReferenceOps(
    ReferenceMoE,
    ReferenceLora,
    ReferenceRowwise,
    ReferenceEncoder,
    ReferenceProgram,
    ReferenceRecurrent,
    ReferenceSampling,
    ReferenceCommunicators,
    Ops,
):
    """All the operations in plain torch."""
