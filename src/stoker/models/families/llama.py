"""Llama: the plain decoder, with optional biases throughout."""

from stoker.models.decoder import Block, Decoder, DecoderConfig, SelfAttention
from stoker.weights.blueprint import Scope


class Config(DecoderConfig, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        bias = config.attention_bias
        attention = SelfAttention(config, scope / "self_attn", qkv_bias=bias, out_bias=bias)
        return Block(config, scope, attention, config.mlp_bias)

    return Decoder(config, root, layer)
