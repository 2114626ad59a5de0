"""Mistral: the plain decoder, with one sliding window for every layer."""

from stoker.models.attention import SelfAttention
from stoker.models.config import Count, DecoderConfig
from stoker.models.decoder import Block, Decoder
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        attention = SelfAttention(config, scope / "self_attn", window=config.sliding_window)
        return Block(config, scope, attention)

    return Decoder(config, root, layer)
