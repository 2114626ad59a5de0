"""Qwen3-Next: three Gated DeltaNet layers for each layer of gated attention, and MoE."""

from typing import ClassVar, Literal

from stoker.models.config import (
    Count,
    EvenSize,
    SmallCount,
    SmallCountOrZero,
    keys_shadowed_by,
    layer_type_at,
)
from stoker.models.decoder import AttentionLayer, Decoder, DecoderLayer
from stoker.models.layers.attention import SelfAttention
from stoker.models.layers.gated_delta_net import GatedDeltaNet, GatedDeltaNetConfig
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class Config(GatedDeltaNetConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3NextConfig`."""

    norm_weight_offset: ClassVar[float] = 1
    supports_partial_rope: ClassVar[bool] = True

    num_key_value_heads: Count | None = 2
    head_dim: EvenSize | None = 256
    max_position_embeddings: Count = 32768
    partial_rotary_factor: float | None = 0.25
    num_experts: SmallCountOrZero = 512
    num_experts_per_tok: SmallCount = 10
    shared_expert_intermediate_size: EvenSize | None = 512
    attention_bias: bool = False
    full_attention_interval: Count = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None

    def unused_keys(self) -> dict[str, str]:
        return keys_shadowed_by("layer_types", self.layer_types, "full_attention_interval")


def build(
    config: Config, root: ParamScope, prefix: str = "model", *, interleaved: bool = True
) -> Decoder:
    """Build the model. `interleaved` says how the Gated DeltaNet projections are stored."""

    def build_attention(scope: ParamScope, index: int) -> AttentionLayer:
        default_type = (
            "linear_attention" if (index + 1) % config.full_attention_interval else "full_attention"
        )
        if layer_type_at(config.layer_types, index, default_type) == "linear_attention":
            return GatedDeltaNet(config, scope / "linear_attn", interleaved=interleaved)
        bias = config.attention_bias
        return SelfAttention(
            config,
            scope / "self_attn",
            qkv_bias=bias,
            out_bias=bias,
            qk_norm=True,
            output_gate=True,
        )

    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        return DecoderLayer(
            config, scope, build_attention(scope, index), config.build_mlp(scope / "mlp", index)
        )

    root.spec.weight_map.ignore(r"mtp\..*")  # Multi-token prediction.
    return Decoder(config, root, build_layer, prefix=prefix)
