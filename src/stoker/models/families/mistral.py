"""Mistral: Llama's decoder, with a sliding window in every layer or in those of `layer_types`."""

from typing import Literal

from stoker.models.config import Count, DecoderConfig, layer_type_at
from stoker.models.decoder import Decoder, DecoderLayer
from stoker.models.layers.attention import SelfAttention
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 2


class Config(DecoderConfig, kw_only=True):
    """The keys and defaults of transformers' `MistralConfig`."""

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def layer_window(self, layer_index: int) -> int | None:
        """A layer's sliding window, or None if it has full attention."""
        is_sliding = (
            layer_type_at(self.layer_types, layer_index, "sliding_attention") == "sliding_attention"
        )
        return self.sliding_window if is_sliding else None


def build(config: Config, root: ParamScope) -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        attention = SelfAttention(
            config, scope / "self_attn", sliding_window=config.layer_window(index)
        )
        return DecoderLayer(config, scope, attention)

    return Decoder(config, root, build_layer)
