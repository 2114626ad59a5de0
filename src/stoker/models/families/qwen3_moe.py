"""Qwen3 with experts, routed by softmax."""

from typing import Literal

from stoker.models.attention import SelfAttention
from stoker.models.config import Count, Width
from stoker.models.decoder import Block, Decoder
from stoker.models.experts import Natural, SoftmaxConfig
from stoker.models.families import qwen2
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1


class Config(SoftmaxConfig, kw_only=True):
    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    num_experts: Natural = 128
    num_local_experts: Natural | None = None  # The same, as transformers 5 saves it.
    moe_intermediate_size: Width = 768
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


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        bias, window = config.attention_bias, config.use_sliding_window and config.sliding_window
        attention = SelfAttention(
            config,
            scope / "self_attn",
            qkv_bias=bias,
            out_bias=bias,
            qk_norm=True,
            window=window or None,
        )
        return Block(config, scope, attention, config.mlp(scope / "mlp", index))

    return Decoder(config, root, layer)
