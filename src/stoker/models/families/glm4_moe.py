"""GLM-4.5 and its successors: experts routed by sigmoid, and rope on half of each head."""

from typing import ClassVar

from stoker.models.attention import SelfAttention
from stoker.models.config import Count
from stoker.models.decoder import Block, Decoder
from stoker.models.experts import Natural, SigmoidConfig
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class Config(SigmoidConfig, kw_only=True):
    partial_rope: ClassVar[bool] = True

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    rms_norm_eps: float = 1e-5
    partial_rotary_factor: float | None = 0.5
    routed_scaling_factor: float = 1.0
    first_k_dense_replace: Natural = 1
    attention_bias: bool = False
    use_qk_norm: bool = False


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        attention = SelfAttention(
            config, scope / "self_attn", qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm
        )
        return Block(config, scope, attention, config.mlp(scope / "mlp", index))

    root.blueprint.weight_map.ignore(config.prediction_layer)
    return Decoder(config, root, layer)
