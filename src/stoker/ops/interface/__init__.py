"""The operations that every back end implements, and the types that they take.

Activations are two-dimensional, with one row for each token.
"""

from stoker.ops.interface.caches import (
    Cache,
    CacheKind,
    DeltaState,
    IndexKeys,
    LatentRows,
    PagedKV,
)
from stoker.ops.interface.card import Card, Copy
from stoker.ops.interface.experts import ExpertOps, Routing, Stack
from stoker.ops.interface.forward_batch import Batch, BlockTable, StateTable
from stoker.ops.interface.groups import GroupOps
from stoker.ops.interface.layers import Activation, LayerOps
from stoker.ops.interface.matrices import Layout, Matrix, MatrixOps
from stoker.ops.interface.mixing import DeltaWeights, MixingOps
from stoker.ops.interface.sampling import (
    ALL_MASKED,
    NOT_FINITE,
    Ask,
    Choice,
    Draw,
    Drawn,
    SamplingOps,
)
from stoker.ops.interface.tables import UNSEEN, TokenTable

__all__ = [
    "ALL_MASKED",
    "NOT_FINITE",
    "UNSEEN",
    "Activation",
    "Ask",
    "Batch",
    "BlockTable",
    "Cache",
    "CacheKind",
    "Card",
    "Choice",
    "Copy",
    "DeltaState",
    "DeltaWeights",
    "Draw",
    "Drawn",
    "IndexKeys",
    "LatentRows",
    "Layout",
    "Matrix",
    "Ops",
    "PagedKV",
    "Routing",
    "Stack",
    "StateTable",
    "TokenTable",
]


class Ops(MatrixOps, ExpertOps, LayerOps, MixingOps, SamplingOps, GroupOps):
    """All the operations of one back end. Models use nothing else to compute."""
