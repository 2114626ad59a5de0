"""The bidirectional transformer that every encoder family builds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
from torch import Tensor

from stoker.models.config import Count
from stoker.models.interfaces import ContextLimit, Implementation
from stoker.models.layers.layernorm import LayerNorm
from stoker.models.layers.linear import Linear
from stoker.models.pooling.interfaces import Pooler, TextEncoder
from stoker.ops.interface import (
    Activation,
    EncoderAttentionSpec,
    EncoderBatch,
    EncoderHandle,
    EncoderLayerWeights,
    LinearWeights,
)
from stoker.weights.spec import ParamScope, Weight

HiddenActivation = Literal[
    "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish"
]
# From transformers' names to those of the operations.
ACTIVATIONS: dict[HiddenActivation, Activation] = {
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class EncoderConfig(msgspec.Struct, kw_only=True):
    """The keys that all encoders have. A field's type admits only what Stoker implements."""

    vocab_size: Count
    max_position_embeddings: Count = 512
    is_decoder: bool = False
    is_causal: bool | None = None
    add_cross_attention: bool = False
    per_layer_config: Annotated[dict[str, Any], msgspec.Meta(max_length=0)] | None = None

    def __post_init__(self) -> None:
        for key in ("is_decoder", "is_causal", "add_cross_attention"):
            if getattr(self, key):
                raise ValueError(f"{key} is true, and Stoker pools this model type as an encoder")


def check_heads(hidden_size: int, num_heads: int) -> None:
    """For a config's `__post_init__`."""
    if hidden_size % num_heads:
        raise ValueError("the number of attention heads does not divide the hidden size")


@dataclass
class EncoderLayer:
    """One layer's declared weights. `EncoderLayerWeights` says what each part does."""

    num_heads: int
    qkv: Linear
    output: Linear
    attention_norm: LayerNorm | None
    up: Linear
    down: Linear
    mlp_norm: LayerNorm
    activation: Activation
    is_pre_norm: bool = False
    is_gated: bool = False
    window: int = 0
    relative_bias: Weight | None = None
    get_cos_sin: Callable[[], Tensor] | None = None

    def __post_init__(self) -> None:
        self.down.weight.balances_rounding = not self.is_gated  # A gate's products average zero.

    @property
    def matrices(self) -> list[Weight]:
        return [linear.weight for linear in (self.qkv, self.output, self.up, self.down)]

    def loaded_weights(self) -> EncoderLayerWeights:
        head_dim = self.output.weight.shape[1] // self.num_heads
        bias = self.relative_bias.value if self.relative_bias else None
        return EncoderLayerWeights(
            attention=EncoderAttentionSpec(self.num_heads, head_dim, self.window, bias),
            qkv=_linear_weights(self.qkv),
            output=_linear_weights(self.output),
            attention_norm=self.attention_norm.loaded_weights if self.attention_norm else None,
            up=_linear_weights(self.up),
            down=_linear_weights(self.down),
            mlp_norm=self.mlp_norm.loaded_weights,
            activation=self.activation,
            is_pre_norm=self.is_pre_norm,
            is_gated=self.is_gated,
            cos_sin=self.get_cos_sin() if self.get_cos_sin else None,
        )


class Encoder(TextEncoder):
    """Embeddings, layers and any final norm. Building it only declares its weights."""

    implementation: Implementation  # This and the pooler are set by `build_pooling_model`.
    pooler: Pooler

    def __init__(
        self,
        config: EncoderConfig,
        root: ParamScope,
        embed: Callable[[EncoderBatch], Tensor],
        layers: Sequence[EncoderLayer],
        *,
        max_model_len: int,
        num_token_types: int = 1,
        final_norm: LayerNorm | None = None,
    ) -> None:
        self.ops = root.ops
        self.parallel_state = root.parallel_state
        self.vocab_size = config.vocab_size
        self.hidden_size = layers[0].output.weight.shape[0]
        self.max_model_len = max_model_len
        self.context_limit = ContextLimit(max_model_len, "the model has no positions")
        self.num_token_types = num_token_types
        matrices = [weight for layer in layers for weight in layer.matrices]
        self.active_parameters = sum(math.prod(weight.shape) for weight in matrices)
        # The outputs of one layer's matmuls, the MLP's activations, and the residual stream.
        widths = [weight.shape[0] for weight in layers[0].matrices]
        self.activation_width = sum(widths) + layers[0].down.weight.shape[1] + 4 * self.hidden_size
        self._embed = embed
        self._layers = layers
        self._final_norm = final_norm

    def encode(self, batch: EncoderBatch) -> Tensor:
        x = self.ops.encoder_forward(self._embed(batch), self._packed_layers, batch)
        return self._final_norm(x) if self._final_norm else x

    @cached_property
    def _packed_layers(self) -> EncoderHandle:
        """The back end's handle for the layers, made at first use by a worker."""
        return self.ops.pack_encoder([layer.loaded_weights() for layer in self._layers])


def _linear_weights(linear: Linear) -> LinearWeights:
    return LinearWeights(linear.weight.value, linear.bias.value if linear.bias else None)
