"""Qwen3: queries and keys are normalised, head by head, before they are rotated."""

from stoker.models.attention import SelfAttention
from stoker.models.config import Width
from stoker.models.decoder import Block, Decoder
from stoker.models.families import qwen2
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class Config(qwen2.Config, kw_only=True):
    head_dim: Width | None = 128
    attention_bias: bool = False


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        attention = SelfAttention(
            config,
            scope / "self_attn",
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=True,
            window=config.window(index),
        )
        return Block(config, scope, attention)

    return Decoder(config, root, layer)
