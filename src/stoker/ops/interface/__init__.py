"""The operations that every back end implements, and the types that they take.

Activations are two-dimensional, with one row for each token.
"""

from stoker.ops.interface.attention import AttentionOps, GatedDeltaWeights
from stoker.ops.interface.communicator import CommunicatorOps
from stoker.ops.interface.device import Device, PendingCopy
from stoker.ops.interface.encoder import (
    EncoderAttentionSpec,
    EncoderBatch,
    EncoderHandle,
    EncoderLayerWeights,
    EncoderOps,
    LinearWeights,
    NormWeights,
    Reduction,
)
from stoker.ops.interface.forward_batch import BlockTable, ForwardBatch, LastTokens, StateSlots
from stoker.ops.interface.kv_cache import (
    CacheHandle,
    CacheSpec,
    ConvSpec,
    IndexSpec,
    KVSpec,
    LinearAttentionSpec,
    MLASpec,
    RecurrentSpec,
    StateSpec,
)
from stoker.ops.interface.lora import LoraFormat, LoraHandle, LoraOps, LoraRows
from stoker.ops.interface.matmul import MatrixFormat, MatrixHandle, MatrixOps
from stoker.ops.interface.moe import MoEOps, RoutingConfig, StackHandle
from stoker.ops.interface.program import ProgramOps
from stoker.ops.interface.recurrent import RecurrentOps
from stoker.ops.interface.rowwise import Activation, RowwiseOps
from stoker.ops.interface.sampling import (
    ALL_MASKED,
    NOT_FINITE,
    LogprobRequest,
    SampledToken,
    SamplerOutput,
    SamplingMetadata,
    SamplingOps,
)
from stoker.ops.interface.token_table import UNSEEN, TokenTable

__all__ = [
    "ALL_MASKED",
    "NOT_FINITE",
    "UNSEEN",
    "Activation",
    "BlockTable",
    "CacheHandle",
    "CacheSpec",
    "ConvSpec",
    "Device",
    "EncoderAttentionSpec",
    "EncoderBatch",
    "EncoderHandle",
    "EncoderLayerWeights",
    "ForwardBatch",
    "GatedDeltaWeights",
    "IndexSpec",
    "KVSpec",
    "LastTokens",
    "LinearAttentionSpec",
    "LinearWeights",
    "LogprobRequest",
    "LoraFormat",
    "LoraHandle",
    "LoraRows",
    "MLASpec",
    "MatrixFormat",
    "MatrixHandle",
    "NormWeights",
    "Ops",
    "PendingCopy",
    "RecurrentSpec",
    "Reduction",
    "RoutingConfig",
    "SampledToken",
    "SamplerOutput",
    "SamplingMetadata",
    "StackHandle",
    "StateSlots",
    "StateSpec",
    "TokenTable",
]


class Ops(
    EncoderOps,
    MatrixOps,
    MoEOps,
    RowwiseOps,
    ProgramOps,
    AttentionOps,
    RecurrentOps,
    SamplingOps,
    CommunicatorOps,
    LoraOps,
):
    """All the operations of one back end. Models use nothing else to compute."""
