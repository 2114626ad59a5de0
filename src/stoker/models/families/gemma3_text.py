"""Gemma 3: five layers with a sliding window to each global one, and norms around sublayers."""

from typing import Any, ClassVar, Literal

import torch

from stoker.checkpoint.overrides import LAYER_TYPES
from stoker.errors import CheckpointError
from stoker.models.attention import SelfAttention
from stoker.models.config import Count, DecoderConfig, Few, Width, listed, overruled
from stoker.models.decoder import Block, Decoder, SandwichBlock
from stoker.models.layers import GatedMLP
from stoker.models.rope import Positive, Rope
from stoker.weights.blueprint import Scope

NUMERICS_VERSION = 1

NORMS = ("post_attention", "pre_feedforward", "post_feedforward")


class Config(DecoderConfig, kw_only=True):
    gain_offset: ClassVar[float] = 1

    vocab_size: Count = 262208
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Few = 26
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
        is_whole = all(parameters.get(layer_type) for layer_type in LAYER_TYPES)
        for key, rope in parameters.items():
            if not isinstance(rope, dict | None) and (key in LAYER_TYPES or not is_whole):
                raise ValueError(f"rope_parameters has {key}, and not a rope for each layer type")
        self.original_max_position_embeddings = None  # Each of the two ropes has its own.

    def unused_keys(self) -> dict[str, str]:
        unused = overruled("layer_types", self.layer_types, "sliding_window_pattern")
        return unused | {
            "hidden_act": "Gemma 3 reads hidden_activation",
            "original_max_position_embeddings": "Gemma 3 reads it only inside rope_parameters",
        }

    @property
    def rope(self) -> Rope:
        scaling = self.rope_scaling or {}
        if "type" in scaling and "rope_type" not in scaling:
            # transformers 4 scales the rope, and transformers 5 does not.
            raise CheckpointError(
                "Gemma 3's rope_scaling has a type and no rope_type.", "Rename it in config.json."
            )
        return self.rope_from(self._rope_parameters("full_attention") | scaling)

    @property
    def local_rope(self) -> Rope:
        given = self._rope_parameters("sliding_attention")
        return self.rope_from({"rope_theta": self.rope_local_base_freq} | given)

    @property
    def ropes(self) -> dict[str, Rope]:
        return {"full_attention": self.rope, "sliding_attention": self.local_rope}

    def rope_from(self, given: dict[str, Any]) -> Rope:
        rope = super().rope_from(given)
        if rope.rope_type == "yarn" and not rope.truncate:
            # transformers ignores it when a model has two ropes, and vLLM does not.
            raise CheckpointError("Gemma 3's yarn cannot have truncate false.", "Leave it out.")
        return rope

    def _rope_parameters(self, layer_type: str) -> dict[str, Any]:
        return (self.rope_parameters or {}).get(layer_type) or {}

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
