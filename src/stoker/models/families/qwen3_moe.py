"""Qwen3 MoE: Qwen3's attention, and MoE with softmax routing."""

from typing import Literal

from stoker.models.config import Count, EvenSize, SmallCountOrZero
from stoker.models.decoder import Decoder, DecoderLayer
from stoker.models.families import qwen2
from stoker.models.layers.attention import SelfAttention
from stoker.models.layers.fused_moe import SoftmaxMoEConfig
from stoker.weights.spec import ParamScope

NUMERICS_VERSION = 1


class Config(SoftmaxMoEConfig, kw_only=True):
    """The keys and defaults of transformers' `Qwen3MoeConfig`."""

    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    num_experts: SmallCountOrZero = 128
    num_local_experts: SmallCountOrZero | None = None  # transformers 5's name for num_experts.
    moe_intermediate_size: EvenSize = 768
    shared_expert_intermediate_size: Literal[0] | None = None
    norm_topk_prob: bool = False
    attention_bias: bool = False
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096

    def __post_init__(self) -> None:
        if self.num_local_experts is not None:
            self.num_experts = self.num_local_experts
        super().__post_init__()

    def unused_keys(self) -> dict[str, str]:
        return {} if self.use_sliding_window else {"sliding_window": qwen2.WINDOW_IS_OFF}


def build(config: Config, root: ParamScope) -> Decoder:
    def build_layer(scope: ParamScope, index: int) -> DecoderLayer:
        bias = config.attention_bias
        attention = SelfAttention(
            config,
            scope / "self_attn",
            qkv_bias=bias,
            out_bias=bias,
            qk_norm=True,
            sliding_window=config.sliding_window if config.use_sliding_window else None,
        )
        return DecoderLayer(config, scope, attention, config.build_mlp(scope / "mlp", index))

    return Decoder(config, root, build_layer)
