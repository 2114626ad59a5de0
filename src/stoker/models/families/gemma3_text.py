"""Gemma 3: five layers with a sliding window to each global one, and norms around sublayers."""

from typing import ClassVar, Literal

import torch

from stoker.models.attention import SelfAttention
from stoker.models.config import Count, DecoderConfig, Width, listed
from stoker.models.decoder import Block, Decoder, SandwichBlock
from stoker.models.layers import GatedMLP
from stoker.models.rope import Positive, Rope
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1

NORMS = ("post_attention", "pre_feedforward", "post_feedforward")


class Config(DecoderConfig, kw_only=True):
    gain_offset: ClassVar[float] = 1

    vocab_size: Count = 262208
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Width | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4
    query_pre_attn_scalar: Positive = 256
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    attention_bias: bool = False
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_bidirectional_attention:
            raise ValueError("use_bidirectional_attention makes it a model for embeddings")

    @property
    def rope(self) -> Rope:
        return self.rope_from((self.rope_parameters or {}).get("full_attention"), self.rope_scaling)

    @property
    def local_rope(self) -> Rope:
        given = (self.rope_parameters or {}).get("sliding_attention")
        return self.rope_from({"rope_theta": self.rope_local_base_freq}, given)

    @property
    def max_len(self) -> int:
        return self.max_position_embeddings  # It already counts the scaling.


def build(config: Config, root: Scope) -> Decoder:
    def layer(scope: Scope, index: int) -> Block:
        by_rule = "sliding" if (index + 1) % config.sliding_window_pattern else "full"
        local = listed(config.layer_types, index, f"{by_rule}_attention") == "sliding_attention"
        attention = SelfAttention(
            config,
            scope / "self_attn",
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=True,
            window=config.sliding_window if local else None,
            rope=config.local_rope if local else config.rope,
            scale=config.query_pre_attn_scalar**-0.5,
        )
        sizes = config.hidden_size, config.intermediate_size
        mlp = GatedMLP(scope / "mlp", *sizes, activation="gelu")
        return SandwichBlock(config, scope, attention, mlp, NORMS)

    # Rounded to the model's precision, as in training: 73.5 and not 73.32 in bfloat16.
    scale = torch.tensor(config.hidden_size**0.5).to(getattr(torch, root.blueprint.dtype))
    return Decoder(config, root, layer, embedding_scale=float(scale))
