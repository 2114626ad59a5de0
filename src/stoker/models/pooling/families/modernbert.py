"""ModernBERT: pre-norm layers with RoPE and a gated MLP, most of which attend within a window."""

from functools import cache
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from stoker.models.config import Count, EvenSize, SmallCount
from stoker.models.layers.layernorm import LayerNorm
from stoker.models.layers.linear import Linear
from stoker.models.layers.rotary_embedding import RopeConfig, RotaryEmbedding
from stoker.models.pooling.embeddings import WordEmbeddings
from stoker.models.pooling.encoder import (
    ACTIVATIONS,
    Encoder,
    EncoderConfig,
    EncoderLayer,
    HiddenActivation,
    check_heads,
)
from stoker.models.pooling.layers import Dense, Head
from stoker.ops.interface import EncoderBatch
from stoker.weights.spec import ParamScope

PREFIX = "model"
HEADS = r"(head|decoder|classifier)\..*"

LayerType = Literal["full_attention", "sliding_attention"]
Theta = Annotated[float, msgspec.Meta(gt=1)]


class _Rope(msgspec.Struct, forbid_unknown_fields=True):
    """The RoPE settings of one type of layer."""

    rope_type: Literal["default"] = "default"
    rope_theta: Theta | None = None


class Config(EncoderConfig, kw_only=True):
    """The keys and defaults of transformers' `ModernBertConfig`."""

    vocab_size: Count = 50368
    hidden_size: EvenSize = 768
    intermediate_size: EvenSize = 1152
    num_hidden_layers: SmallCount = 22
    num_attention_heads: Count = 12
    hidden_activation: HiddenActivation = "gelu"
    max_position_embeddings: Annotated[int, msgspec.Meta(gt=0, le=2**18)] = 8192
    norm_eps: float = 1e-5
    norm_bias: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    local_attention: Annotated[int, msgspec.Meta(ge=2, lt=2**24)] = 128
    sliding_window: Count | None = None  # Half of `local_attention`, which it replaces.
    global_attn_every_n_layers: SmallCount = 3
    layer_types: list[LayerType] | None = None
    global_rope_theta: Theta = 160000.0
    local_rope_theta: Theta | None = 10000.0  # None: the global one.
    rope_parameters: dict[LayerType, _Rope | None] | None = None
    rope_scaling: None = None
    classifier_pooling: Literal["cls", "mean"] = "cls"
    classifier_bias: bool = False
    classifier_activation: HiddenActivation = "gelu"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.hidden_size, 2 * self.num_attention_heads)  # RoPE rotates pairs.
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError("layer_types has fewer entries than num_hidden_layers")

    def layer_type(self, index: int) -> LayerType:
        if self.layer_types:
            return self.layer_types[index]
        return "sliding_attention" if index % self.global_attn_every_n_layers else "full_attention"

    def rope(self, layer_type: LayerType) -> RopeConfig:
        parameters = (self.rope_parameters or {}).get(layer_type) or _Rope()
        local_theta = self.local_rope_theta if layer_type == "sliding_attention" else None
        return RopeConfig(
            rope_theta=parameters.rope_theta or local_theta or self.global_rope_theta,
            partial_rotary_factor=1.0,
            original_max_position_embeddings=self.max_position_embeddings,
        )

    def build_norm(self, scope: ParamScope) -> LayerNorm:
        return LayerNorm(scope, self.hidden_size, self.norm_eps, bias=self.norm_bias)


def build(config: Config, root: ParamScope) -> Encoder:
    ops, size, mlp_size = root.ops, config.hidden_size, config.intermediate_size
    window = config.sliding_window or config.local_attention // 2
    head_dim = size // config.num_attention_heads
    words = WordEmbeddings(root / "embeddings.tok_embeddings", config.vocab_size, size)
    embeddings_norm = config.build_norm(root / "embeddings.norm")

    def embed(batch: EncoderBatch) -> Tensor:
        return embeddings_norm(words(batch))

    @cache
    def rope_of(layer_type: LayerType) -> RotaryEmbedding:
        return RotaryEmbedding(root / layer_type, config.rope(layer_type), head_dim)

    @cache
    def cos_sin_of(rope: RotaryEmbedding) -> Tensor:
        positions = torch.arange(config.max_position_embeddings, dtype=torch.int32)
        return ops.cos_sin(ops.device.upload(positions), rope.inv_freq, rope.amplitude)

    def build_layer(scope: ParamScope, index: int) -> EncoderLayer:
        layer_type = config.layer_type(index)
        rope = rope_of(layer_type)
        return EncoderLayer(
            num_heads=config.num_attention_heads,
            qkv=Linear(scope, {"attn.Wqkv": 3 * size}, size, bias=config.attention_bias),
            output=Linear(scope, {"attn.Wo": size}, size, bias=config.attention_bias),
            attention_norm=config.build_norm(scope / "attn_norm") if index else None,
            up=Linear(scope, {"mlp.Wi": 2 * mlp_size}, size, bias=config.mlp_bias),
            down=Linear(scope, {"mlp.Wo": size}, mlp_size, bias=config.mlp_bias),
            mlp_norm=config.build_norm(scope / "mlp_norm"),
            activation=ACTIVATIONS[config.hidden_activation],
            is_pre_norm=True,
            is_gated=True,
            window=window if layer_type == "sliding_attention" else 0,
            get_cos_sin=lambda: cos_sin_of(rope),
        )

    layers = [build_layer(root / "layers" / i, i) for i in range(config.num_hidden_layers)]
    return Encoder(
        config,
        root,
        embed,
        layers,
        max_model_len=config.max_position_embeddings,
        final_norm=config.build_norm(root / "final_norm"),
    )


def build_classifier(config: Config, root: ParamScope, num_labels: int, per_token: bool) -> Head:
    size = config.hidden_size
    activation = ACTIVATIONS[config.classifier_activation]
    dense = Dense(root / "head.dense", size, size, activation, bias=config.classifier_bias)
    norm = config.build_norm(root / "head.norm")
    classifier = Dense(root / "classifier", size, num_labels)
    return Head([dense, norm, classifier], config.classifier_pooling)
