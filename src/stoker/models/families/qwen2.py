"""Qwen2 and Qwen2.5: the QKV projection always has a bias, though no config key says so."""

from typing import Literal

from stoker.models.config import Count, DecoderConfig, keys_shadowed_by, layer_type_at
from stoker.models.decoder import Decoder, DecoderLayer
from stoker.models.layers.attention import SelfAttention
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1

WINDOW_IS_OFF = "use_sliding_window is false"


class Config(DecoderConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen2Config`."""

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
        unused = keys_shadowed_by("layer_types", self.layer_types, "max_window_layers")
        if not any(map(self.layer_window, range(self.num_hidden_layers))):
            reason = "sliding_window, layer_types and max_window_layers give no layer a window"
            unused |= dict.fromkeys(("use_sliding_window", "sliding_window"), reason)
        return unused

    def layer_window(self, layer_index: int) -> int | None:
        """A layer's sliding window, or None if it has full attention."""
        default_type = (
            "sliding_attention" if layer_index >= self.max_window_layers else "full_attention"
        )
        is_sliding = (
            layer_type_at(self.layer_types, layer_index, default_type) == "sliding_attention"
        )
        return self.sliding_window if is_sliding and self.use_sliding_window else None


def build(config: Config, root: ParamScope, prefix: str = "model") -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        window = config.layer_window(index)
        attention = SelfAttention(config, scope / "self_attn", qkv_bias=True, sliding_window=window)
        return DecoderLayer(config, scope, attention)

    return Decoder(config, root, build_layer, prefix=prefix)
