"""GLM-4.5 and its successors: MoE with sigmoid routing, and RoPE on half of each head."""

from typing import ClassVar

from stoker.models.config import Count, SmallCountOrZero
from stoker.models.decoder import Decoder, DecoderLayer
from stoker.models.layers.attention import SelfAttention
from stoker.models.layers.fused_moe import SigmoidMoEConfig
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class Config(SigmoidMoEConfig, kw_only=True):
    """The keys and defaults of transformers' `Glm4MoeConfig`."""

    supports_partial_rope: ClassVar[bool] = True

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float | None = 0.5
    routed_scaling_factor: float = 1.0
    first_k_dense_replace: SmallCountOrZero = 1
    attention_bias: bool = False
    use_qk_norm: bool = False


def build(config: Config, root: ParamScope) -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        attention = SelfAttention(
            config, scope / "self_attn", qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm
        )
        return DecoderLayer(config, scope, attention, config.build_mlp(scope / "mlp", index))

    root.spec.weight_map.ignore(config.mtp_pattern)
    return Decoder(config, root, build_layer)
