"""Qwen2 and Qwen2.5: biases on queries, keys and values, though no config key says so."""

from typing import Literal

from stoker.models.attention import SelfAttention
from stoker.models.config import Count, DecoderConfig, listed
from stoker.models.decoder import Block, Decoder
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class Config(DecoderConfig, kw_only=True):
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28  # Despite the name, the layers from here on have the window.
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def window(self, layer: int) -> int | None:
        by_rule = "sliding_attention" if layer >= self.max_window_layers else "full_attention"
        sliding = listed(self.layer_types, layer, by_rule) == "sliding_attention"
        return self.sliding_window if sliding and self.use_sliding_window else None


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        window = config.window(index)
        attention = SelfAttention(config, scope / "self_attn", qkv_bias=True, window=window)
        return Block(config, scope, attention)

    return Decoder(config, root, layer)
