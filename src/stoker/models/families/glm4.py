"""GLM-4-0414 and GLM-Z1: sandwich norms, and RoPE on half of each head."""

from typing import ClassVar

from stoker.models.config import Count, DecoderConfig, EvenSize
from stoker.models.decoder import Decoder, DecoderLayer, SandwichNormLayer
from stoker.models.layers.attention import SelfAttention
from stoker.models.layers.linear import GatedMLP
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1

# Despite its name, post_attention_layernorm normalizes the MLP's input.
_NORM_NAMES = ("post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm")


class Config(DecoderConfig, kw_only=True):
    """The keys and defaults of transformers' `Glm4Config`."""

    supports_partial_rope: ClassVar[bool] = True

    num_key_value_heads: Count | None = 2
    head_dim: EvenSize | None = 128
    rms_norm_eps: float = 1.5625e-7
    max_position_embeddings: Count = 131072
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = True


def build(config: Config, root: ParamScope) -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        attention = SelfAttention(
            config, scope / "self_attn", qkv_bias=config.attention_bias, rope_interleaved=True
        )
        mlp = GatedMLP(
            scope / "mlp", config.hidden_size, config.intermediate_size, fused_gate_up=True
        )
        return SandwichNormLayer(config, scope, attention, mlp, _NORM_NAMES)

    return Decoder(config, root, build_layer)
