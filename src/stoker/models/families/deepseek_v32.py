"""DeepSeek-V3.2: DeepSeek-V3 with DeepSeek Sparse Attention."""

from typing import Literal

from stoker.models.config import Count, SmallCount
from stoker.models.decoder import Decoder, DecoderLayer
from stoker.models.layers.mla import Indexer, MLAAttention, SparseMLAConfig
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class Config(SparseMLAConfig, kw_only=True):
    """The keys and defaults of transformers' `DeepseekV32Config`."""

    max_position_embeddings: Count = 163840
    n_group: SmallCount = 8
    topk_group: SmallCount = 4
    index_n_heads: Count = 64
    indexer_rope_interleave: Literal[False] = False


def build(config: Config, root: ParamScope) -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        indexer = Indexer(config, scope / "self_attn" / "indexer")
        attention = MLAAttention(config, scope / "self_attn", indexer)
        return DecoderLayer(config, scope, attention, config.build_mlp(scope / "mlp", index))

    root.spec.weight_map.ignore(config.mtp_pattern)
    return Decoder(config, root, build_layer)
