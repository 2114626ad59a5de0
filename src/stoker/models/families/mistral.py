"""Mistral: the plain decoder, with a sliding window in every layer or in those that it lists."""

from typing import Literal

from stoker.models.attention import SelfAttention
from stoker.models.config import Count, DecoderConfig, listed
from stoker.models.decoder import Block, Decoder
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 2


class Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def window(self, layer: int) -> int | None:
        sliding = listed(self.layer_types, layer, "sliding_attention") == "sliding_attention"
        return self.sliding_window if sliding else None


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        attention = SelfAttention(config, scope / "self_attn", window=config.window(index))
        return Block(config, scope, attention)

    return Decoder(config, root, layer)
