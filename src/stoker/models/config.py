"""The keys of config.json that decoders share, with transformers' defaults."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from stoker.checkpoint.description import parse
from stoker.models.layers import RMSNorm
from stoker.models.rope import Rope
from stoker.weights.blueprint import Scope

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**24)]
Width = Annotated[int, msgspec.Meta(gt=0, lt=2**24, multiple_of=2)]
Few = Annotated[int, msgspec.Meta(gt=0, le=4096)]


class DecoderConfig(msgspec.Struct, kw_only=True):
    gain_offset: ClassVar[float] = 0  # Some families store each norm's gain less one.

    vocab_size: Count
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Few
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Width | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    max_position_embeddings: Count = 2048
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"a head of {self.head_size} values cannot be rotated in pairs")

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        return self.rope_from(self.rope_parameters, self.rope_scaling)

    @property
    def max_len(self) -> int:
        return self.rope.reach(self.max_position_embeddings)

    def rope_from(self, *layers: dict[str, Any] | None) -> Rope:
        """One form for the old spelling, the new one, and an override of one by the other."""
        fields: dict[str, Any] = {
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        for given in filter(None, layers):
            spelled = {"rope_type": given.get("type")} | given
            fields |= {key: value for key, value in spelled.items() if value is not None}
        return parse(fields, Rope)

    def norm(self, scope: Scope, size: int = 0) -> RMSNorm:
        return RMSNorm(scope, size or self.hidden_size, self.rms_norm_eps, self.gain_offset)


def listed(kinds: Sequence[str] | None, layer: int, otherwise: str) -> str:
    """A layer's kind. A config's own list wins over its rule."""
    return kinds[layer] if kinds and layer < len(kinds) else otherwise
