"""MPNet: RoBERTa without token types, and with a learned bias for each distance in attention."""

import math
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from stoker.models.config import Count
from stoker.models.pooling.encoder import Encoder
from stoker.models.pooling.families import bert, roberta
from stoker.weights.spec import ParamScope

PREFIX = "mpnet"
HEADS = roberta.HEADS

# transformers fixes these three, whatever the config says.
_PAD_TOKEN_ID = 1
_NUM_BUCKETS = 32
_MAX_DISTANCE = 128

_NAMES = bert.LayerNames(
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    output="attention.attn.o",
    attention_norm="attention.LayerNorm",
)


class Config(bert.Config, kw_only=True):
    """The keys and defaults of transformers' `MPNetConfig`."""

    vocab_size: Count = 30527
    max_position_embeddings: Annotated[int, msgspec.Meta(gt=_PAD_TOKEN_ID + 1, lt=2**24)] = 512
    relative_attention_num_buckets: Literal[32] = 32


def build(config: Config, root: ParamScope) -> Encoder:
    scope = root / "encoder"
    layers = bert.build_layers(config, scope / "layer", _NAMES)
    relative_bias = scope.declare_tensor(
        "relative_attention_bias.weight",
        (_NUM_BUCKETS, config.num_attention_heads),
        lambda stored: stored[_buckets_by_distance()].T,
    )
    for layer in layers:
        layer.relative_bias = relative_bias
    return bert.assemble(config, root, layers, pad_token_id=_PAD_TOKEN_ID, has_token_types=False)


build_classifier = roberta.build_classifier


def _buckets_by_distance() -> Tensor:
    """The bucket of each distance from a query to a key, from `-_MAX_DISTANCE` on.

    Each direction has half of the buckets. Half of those hold one distance each, and the others
    grow geometrically. The logarithm is in float32, so that the edges fall as they did in training.
    """
    per_direction = _NUM_BUCKETS // 2
    num_exact = per_direction // 2
    offsets = torch.arange(-_MAX_DISTANCE, _MAX_DISTANCE + 1)
    distances = offsets.abs()
    growth = torch.log(distances.clamp(min=num_exact).float() / num_exact)
    wide = num_exact + (growth / math.log(_MAX_DISTANCE / num_exact) * num_exact).long()
    buckets = torch.where(distances < num_exact, distances, wide.clamp(max=per_direction - 1))
    return buckets + per_direction * (offsets > 0)
