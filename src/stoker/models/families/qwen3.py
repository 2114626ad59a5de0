"""Qwen3: queries and keys get a per-head RMSNorm (QK norm) before RoPE."""

from stoker.models.config import EvenSize
from stoker.models.decoder import Decoder, DecoderLayer
from stoker.models.families import qwen2
from stoker.models.layers.attention import SelfAttention
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class Config(qwen2.Config, kw_only=True):
    """The keys and defaults of transformers' `Qwen3Config`."""

    head_dim: EvenSize | None = 128
    attention_bias: bool = False


def build(config: Config, root: ParamScope) -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        attention = SelfAttention(
            config,
            scope / "self_attn",
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=True,
            sliding_window=config.layer_window(index),
        )
        return DecoderLayer(config, scope, attention)

    return Decoder(config, root, build_layer)
