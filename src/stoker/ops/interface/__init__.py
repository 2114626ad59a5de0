"""What a device must do. Activations are two-dimensional: one row for each token."""

from stoker.ops.interface.caches import (
    Batch,
    BlockTable,
    Cache,
    CacheKind,
    DeltaState,
    IndexKeys,
    LatentRows,
    PagedKV,
    StateTable,
)
from stoker.ops.interface.card import Card, Copy
from stoker.ops.interface.experts import ExpertOps, Routing, Stack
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
    pass
