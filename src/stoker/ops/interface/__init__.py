"""What a device must do. Activations are two-dimensional: one row for each token."""

from stoker.ops.interface.layers import Batch, Cache, LayerOps, PagedKV
from stoker.ops.interface.matrices import Layout, Matrix, MatrixOps
from stoker.ops.interface.sampling import ALL_MASKED, NOT_FINITE, Ask, Draw, SamplingOps

__all__ = [
    "ALL_MASKED",
    "NOT_FINITE",
    "Ask",
    "Batch",
    "Cache",
    "Draw",
    "Layout",
    "Matrix",
    "Ops",
    "PagedKV",
]


class Ops(MatrixOps, LayerOps, SamplingOps):
    pass
