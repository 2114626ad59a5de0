"""GLM-4-0414 and GLM-Z1: a norm on each side of each sublayer, and rope on half of each head."""

from typing import ClassVar

from stoker.models.attention import SelfAttention
from stoker.models.config import Count, DecoderConfig, Width
from stoker.models.decoder import Block, Decoder, SandwichBlock
from stoker.models.layers import GatedMLP
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1

# The norm that the checkpoint calls "post_attention" belongs to the MLP's input.
NORMS = ("post_self_attn", "post_attention", "post_mlp")


class Config(DecoderConfig, kw_only=True):
    partial_rope: ClassVar[bool] = True

    num_key_value_heads: Count | None = 2
    head_dim: Width | None = 128
    rms_norm_eps: float = 1.5625e-7
    max_position_embeddings: Count = 131072
    partial_rotary_factor: float | None = 0.5
    attention_bias: bool = True


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        attention = SelfAttention(
            config, scope / "self_attn", qkv_bias=config.attention_bias, interleaved=True
        )
        mlp = GatedMLP(scope / "mlp", config.hidden_size, config.intermediate_size, fused=True)
        return SandwichBlock(config, scope, attention, mlp, NORMS)

    return Decoder(config, root, layer)
