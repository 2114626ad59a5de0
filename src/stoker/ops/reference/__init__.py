"""The operations in plain torch: the oracle for the kernels, and the back end without kernels.

Torch chooses its order of summation by shape, so results here depend slightly on the batch.
"""

from stoker.ops.interface import Ops
from stoker.ops.reference.experts import ReferenceExperts
from stoker.ops.reference.groups import ReferenceGroups
from stoker.ops.reference.layers import ReferenceLayers
from stoker.ops.reference.mixing import ReferenceMixing
from stoker.ops.reference.sampling import ReferenceSampling


class ReferenceOps(
    ReferenceExperts,
    ReferenceLayers,
    ReferenceMixing,
    ReferenceSampling,
    ReferenceGroups,
    Ops,
):
    """All the operations in plain torch."""
