"""Llama: the plain decoder, with optional biases throughout."""

from stoker.models.attention import SelfAttention
from stoker.models.config import DecoderConfig
from stoker.models.decoder import Block, Decoder
from stoker.models.layers import GatedMLP
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class Config(DecoderConfig, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False


def build(config: Config, root: Scope, body: str = "model") -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        bias = config.attention_bias
        attention = SelfAttention(config, scope / "self_attn", qkv_bias=bias, out_bias=bias)
        sizes = config.hidden_size, config.intermediate_size
        return Block(
            config, scope, attention, GatedMLP(scope / "mlp", *sizes, bias=config.mlp_bias)
        )

    return Decoder(config, root, layer, body=body)
