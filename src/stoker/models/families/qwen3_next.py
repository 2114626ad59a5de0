"""Qwen3-Next: three gated delta nets to each layer of gated attention, and experts."""

from typing import ClassVar, Literal

from stoker.models.attention import SelfAttention
from stoker.models.config import Count, Few, Width, listed, overruled
from stoker.models.decoder import Block, Decoder, Mixer
from stoker.models.delta import DeltaConfig, DeltaNet
from stoker.models.experts import Natural
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class Config(DeltaConfig, kw_only=True):
    gain_offset: ClassVar[float] = 1
    partial_rope: ClassVar[bool] = True

    num_key_value_heads: Count | None = 2
    head_dim: Width | None = 256
    max_position_embeddings: Count = 32768
    partial_rotary_factor: float | None = 0.25
    num_experts: Natural = 512
    num_experts_per_tok: Few = 10
    shared_expert_intermediate_size: Width | None = 512
    attention_bias: bool = False
    full_attention_interval: Count = 4
    layer_types: list[Literal["full_attention", "linear_attention"]] | None = None

    def unused_keys(self) -> dict[str, str]:
        return overruled("layer_types", self.layer_types, "full_attention_interval")


def build(config: Config, root: Scope, body: str = "model", grouped: bool = True) -> Decoder:
    def mixer(scope: Scope, index: int) -> Mixer:
        by_rule = "linear" if (index + 1) % config.full_attention_interval else "full"
        if listed(config.layer_types, index, f"{by_rule}_attention") == "linear_attention":
            return DeltaNet(config, scope / "linear_attn", grouped=grouped)
        bias = config.attention_bias
        return SelfAttention(
            config, scope / "self_attn", qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True
        )

    def layer(scope: Scope, index: int) -> Block:
        return Block(config, scope, mixer(scope, index), config.mlp(scope / "mlp", index))

    root.blueprint.weight_map.ignore(r"mtp\..*")  # Multi-token prediction.
    return Decoder(config, root, layer, body=body)
