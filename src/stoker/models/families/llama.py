"""Llama: the standard decoder, with optional biases in attention and the MLP."""

from stoker.models.config import DecoderConfig
from stoker.models.decoder import Decoder, DecoderLayer
from stoker.models.layers.attention import SelfAttention
from stoker.models.layers.linear import GatedMLP
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class Config(DecoderConfig, kw_only=True):
    """The keys and defaults of transformers' `LlamaConfig`."""

    attention_bias: bool = False
    mlp_bias: bool = False


def build(config: Config, root: ParamScope, prefix: str = "model") -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        bias = config.attention_bias
        attention = SelfAttention(config, scope / "self_attn", qkv_bias=bias, out_bias=bias)
        mlp = GatedMLP(
            scope / "mlp", config.hidden_size, config.intermediate_size, bias=config.mlp_bias
        )
        return DecoderLayer(config, scope, attention, mlp)

    return Decoder(config, root, build_layer, prefix=prefix)
