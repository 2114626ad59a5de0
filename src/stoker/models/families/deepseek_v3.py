"""DeepSeek-V3, R1 and Kimi K2: MLA, and MoE with grouped sigmoid routing."""

from stoker.models.config import Count, SmallCount
from stoker.models.decoder import Decoder, DecoderLayer
from stoker.models.layers.mla import MLAAttention, MLAConfig
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class Config(MLAConfig, kw_only=True):
    """The keys and defaults of transformers' `DeepseekV3Config`."""

    max_position_embeddings: Count = 4096
    n_group: SmallCount = 8
    topk_group: SmallCount = 4


def build(config: MLAConfig, root: ParamScope) -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        attention = MLAAttention(config, scope / "self_attn")
        return DecoderLayer(config, scope, attention, config.build_mlp(scope / "mlp", index))

    root.spec.weight_map.ignore(config.mtp_pattern)
    return Decoder(config, root, build_layer)
