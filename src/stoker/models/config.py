"""The keys of config.json that decoders share, with transformers' defaults."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from stoker.checkpoint.description import parse
from stoker.errors import CheckpointError
from stoker.models.layers import RMSNorm
from stoker.models.rope import Rope
from stoker.weights.blueprint import Scope

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**24)]
Width = Annotated[int, msgspec.Meta(gt=0, lt=2**24, multiple_of=2)]
Few = Annotated[int, msgspec.Meta(gt=0, le=4096)]


class BaseConfig(msgspec.Struct, kw_only=True):
    """Keys that transformers reads in any config. The types admit only what Stoker computes."""

    is_causal: bool = True
    per_layer_config: Annotated[dict[str, Any], msgspec.Meta(max_length=0)] | None = None

    def __post_init__(self) -> None:
        if not self.is_causal:
            raise ValueError("is_causal is false, and Stoker has no bidirectional attention")


class DecoderConfig(BaseConfig, kw_only=True):
    gain_offset: ClassVar[float] = 0  # Some families store each norm's gain less one.
    partial_rope: ClassVar[bool] = False  # Whether the family can rotate a part of each head.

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
    partial_rotary_factor: float | None = 1.0
    original_max_position_embeddings: Count | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"a head_dim of {self.head_size} cannot be rotated in pairs")
        for key in ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern"):
            kinds = getattr(self, key, None)
            if kinds is not None and len(kinds) < self.num_hidden_layers:
                raise ValueError(f"{key} has fewer entries than num_hidden_layers")

    def unused_keys(self) -> dict[str, str]:
        """Keys of the family that have no effect in this config, each with the reason."""
        return {}

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> Rope:
        parameters = self.rope_parameters or {}
        rope = self.rope_from(self.rope_scaling or parameters)
        # transformers lets rope_scaling replace all of rope_parameters, even the trained values.
        for key in ("rope_theta", "partial_rotary_factor"):
            hidden = self.rope_scaling and key not in self.rope_scaling
            if hidden and parameters.get(key) not in (None, getattr(rope, key)):
                raise CheckpointError(
                    f"The model's config.json has a rope_scaling, which hides the {key} in its "
                    "rope_parameters.",
                    "Move the keys of rope_scaling into rope_parameters.",
                )
        return rope

    @property
    def ropes(self) -> dict[str, Rope]:
        """By the type of layer, if they differ."""
        return {"": self.rope}

    @property
    def max_len(self) -> int:
        return self.rope.reach(self.max_position_embeddings)

    def rope_from(self, given: dict[str, Any]) -> Rope:
        """From a mapping like rope_parameters, and the keys beside it that stand in for its own."""
        fields: dict[str, Any] = {
            "rope_type": given.get("type") or "default",
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        fields |= {key: value for key, value in given.items() if value is not None}
        if nested := [key for key, value in given.items() if isinstance(value, dict)]:
            raise CheckpointError(
                f"The model's rope_parameters has {nested[0]}, but its layers all have one rope."
            )
        if self.original_max_position_embeddings:
            fields["original_max_position_embeddings"] = self.original_max_position_embeddings
        if "truncate" in given and given["truncate"] is None:
            fields["truncate"] = False
        rope = parse(fields, Rope)
        if rope.partial_rotary_factor != 1 and not self.partial_rope:
            raise CheckpointError(
                f"The model's config.json has a partial_rotary_factor of "
                f"{rope.partial_rotary_factor}, but its model_type rotates whole heads."
            )
        if "factor" in fields or rope.rope_type in ("default", "dynamic"):
            return rope
        if rope.rope_type != "yarn":
            raise CheckpointError(f"The model's rope of rope_type {rope.rope_type} has no factor.")
        ratio = self.max_position_embeddings / rope.original_max_position_embeddings
        return msgspec.structs.replace(rope, factor=ratio)

    def norm(self, scope: Scope, size: int = 0) -> RMSNorm:
        return RMSNorm(scope, size or self.hidden_size, self.rms_norm_eps, self.gain_offset)


def listed(kinds: Sequence[str] | None, layer: int, otherwise: str) -> str:
    """A layer's kind. A config's own list wins over its rule."""
    return kinds[layer] if kinds else otherwise


def overruled(list_key: str, kinds: Sequence[str] | None, *rule_keys: str) -> dict[str, str]:
    """For `unused_keys`: the keys of a rule, if the config has a list in its place."""
    reason = f"{list_key} lists every layer. Override that too, if only with null"
    return dict.fromkeys(rule_keys, reason) if kinds else {}
