"""MPNet: RoBERTa without token types, and with a learned bias for each distance in attention."""

from typing import Annotated, Literal

import msgspec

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
    buckets = [_bucket(offset) for offset in range(-_MAX_DISTANCE, _MAX_DISTANCE + 1)]
    relative_bias = scope.declare_tensor(
        "relative_attention_bias.weight",
        (_NUM_BUCKETS, config.num_attention_heads),
        lambda stored: stored[buckets].T,
    )
    for layer in layers:
        layer.relative_bias = relative_bias
    return bert.assemble(config, root, layers, pad_token_id=_PAD_TOKEN_ID, has_token_types=False)


build_classifier = roberta.build_classifier


def _bucket(offset: int) -> int:
    """The bucket of a key that is this far after its query.

    Each direction has half of the buckets. Half of those hold one distance each, and each of the
    others starts sqrt(2) times as far away as the last. In integers, no processor moves an edge.
    """
    per_direction = _NUM_BUCKETS // 2
    num_exact = per_direction // 2
    bucket = abs(offset)
    if bucket >= num_exact:
        num_doublings = (offset**2 // num_exact**2).bit_length() - 1
        bucket = min(num_exact + num_doublings, per_direction - 1)
    return bucket + per_direction * (offset > 0)
