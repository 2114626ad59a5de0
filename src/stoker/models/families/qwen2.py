"""Qwen2 and Qwen2.5: biases on queries, keys and values, though no config key says so."""

from typing import Literal

from stoker.models.attention import SelfAttention
from stoker.models.config import Count, DecoderConfig, listed, overruled
from stoker.models.decoder import Block, Decoder
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1

WINDOW_IS_OFF = "use_sliding_window is false"


class Config(DecoderConfig, kw_only=True):
    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28  # Despite the name, the layers from here on have the window.
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        has_window = self.use_sliding_window and self.sliding_window
        if "sliding_attention" in (self.layer_types or ()) and not has_window:
            raise ValueError(
                "layer_types has sliding_attention, which needs use_sliding_window and a "
                "sliding_window"
            )

    def unused_keys(self) -> dict[str, str]:
        if not self.use_sliding_window:
            return dict.fromkeys(("sliding_window", "max_window_layers"), WINDOW_IS_OFF)
        unused = overruled("layer_types", self.layer_types, "max_window_layers")
        if not any(map(self.window, range(self.num_hidden_layers))):
            reason = "sliding_window, layer_types and max_window_layers give no layer a window"
            unused |= dict.fromkeys(("use_sliding_window", "sliding_window"), reason)
        return unused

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
