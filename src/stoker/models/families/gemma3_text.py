"""Gemma 3's text model: five sliding-window layers for each global one, and sandwich norms."""

from typing import Any, ClassVar, Literal

import torch

from stoker.checkpoint.overrides import LAYER_TYPES
from stoker.errors import CheckpointError
from stoker.models.config import (
    Count,
    DecoderConfig,
    EvenSize,
    SmallCount,
    keys_shadowed_by,
    layer_type_at,
)
from stoker.models.decoder import Decoder, DecoderLayer, SandwichNormLayer
from stoker.models.layers.attention import SelfAttention
from stoker.models.layers.linear import GatedMLP
from stoker.models.layers.rotary_embedding import PositiveFloat, RopeConfig
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1

_NORM_NAMES = (
    "post_attention_layernorm",
    "pre_feedforward_layernorm",
    "post_feedforward_layernorm",
)


class Config(DecoderConfig, kw_only=True):
    """The keys and defaults of transformers' `Gemma3TextConfig`."""

    norm_weight_offset: ClassVar[float] = 1

    vocab_size: Count = 262208
    hidden_size: EvenSize = 2304
    intermediate_size: EvenSize = 9216
    num_hidden_layers: SmallCount = 26
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: EvenSize | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    attention_bias: bool = False
    hidden_act: Any = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention makes it a model for embeddings")
        # Some releases of transformers save stray keys beside the two ropes, and read none of them.
        parameters = self.rope_parameters or {}
        has_both_ropes = all(parameters.get(layer_type) for layer_type in LAYER_TYPES)
        for key, rope in parameters.items():
            if not isinstance(rope, dict | None) and (key in LAYER_TYPES or not has_both_ropes):
                raise ValueError(f"rope_parameters has {key}, and not a rope for each layer type")
        self.original_max_position_embeddings = None  # Each of the two ropes has its own.

    def unused_keys(self) -> dict[str, str]:
        unused = keys_shadowed_by("layer_types", self.layer_types, "sliding_window_pattern")
        return unused | {
            "hidden_act": "Gemma 3 reads hidden_activation",
            "original_max_position_embeddings": "Gemma 3 reads it only inside rope_parameters",
        }

    @property
    def rope(self) -> RopeConfig:
        scaling = self.rope_scaling or {}
        if "type" in scaling and "rope_type" not in scaling:
            # Refused as ambiguous: transformers 4 applies this scaling, and 5 does not.
            raise CheckpointError(
                "Gemma 3's rope_scaling has a type and no rope_type.", "Rename it in config.json."
            )
        return self.parse_rope(self._rope_parameters("full_attention") | scaling)

    @property
    def sliding_rope(self) -> RopeConfig:
        parameters = self._rope_parameters("sliding_attention")
        return self.parse_rope({"rope_theta": self.rope_local_base_freq} | parameters)

    @property
    def ropes(self) -> dict[str, RopeConfig]:
        return {"full_attention": self.rope, "sliding_attention": self.sliding_rope}

    def parse_rope(self, parameters: dict[str, Any]) -> RopeConfig:
        rope = super().parse_rope(parameters)
        if rope.rope_type == "yarn" and not rope.truncate:
            # Refused as ambiguous: transformers ignores it in Gemma 3, and vLLM does not.
            raise CheckpointError("Gemma 3's yarn cannot have truncate false.", "Leave it out.")
        return rope

    def _rope_parameters(self, layer_type: str) -> dict[str, Any]:
        return (self.rope_parameters or {}).get(layer_type) or {}

    @property
    def max_model_len(self) -> int:
        return self.max_position_embeddings  # Gemma 3 states the length after RoPE scaling.


def build(config: Config, root: ParamScope) -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        default_type = (
            "sliding_attention" if (index + 1) % config.sliding_window_pattern else "full_attention"
        )
        is_sliding = layer_type_at(config.layer_types, index, default_type) == "sliding_attention"
        attention = SelfAttention(
            config,
            scope / "self_attn",
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=True,
            sliding_window=config.sliding_window if is_sliding else None,
            rope=config.sliding_rope if is_sliding else config.rope,
            scale=config.query_pre_attn_scalar**-0.5,
        )
        mlp = GatedMLP(
            scope / "mlp", config.hidden_size, config.intermediate_size, activation="gelu"
        )
        return SandwichNormLayer(config, scope, attention, mlp, _NORM_NAMES)

    # The embedding scale is rounded to the model's dtype, as in training:
    # 73.5 and not 73.32 in bfloat16.
    scale = torch.tensor(config.hidden_size**0.5).to(getattr(torch, root.spec.dtype))
    return Decoder(config, root, build_layer, embedding_scale=float(scale))
