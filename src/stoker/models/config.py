"""The config.json keys that all decoders share, with transformers' defaults."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.errors import CheckpointError
from stoker.models.layers.layernorm import RMSNorm
from stoker.models.layers.rotary_embedding import RopeConfig
from stoker.weights.spec import ParamScope

# Bounded integer types, so that an absurd size in config.json is refused when it is parsed.
Count = Annotated[int, msgspec.Meta(gt=0, lt=2**24)]
EvenSize = Annotated[int, msgspec.Meta(gt=0, lt=2**24, multiple_of=2)]
SmallCount = Annotated[int, msgspec.Meta(gt=0, le=4096)]
SmallCountOrZero = Annotated[int, msgspec.Meta(ge=0, le=4096)]


class BaseConfig(msgspec.Struct, kw_only=True):
    """The keys that transformers reads in any config.

    Here and in subclasses, a field's type admits only the values that Stoker implements, so any
    other value is refused by name.
    """

    is_causal: bool = True
    per_layer_config: Annotated[dict[str, Any], msgspec.Meta(max_length=0)] | None = None

    def __post_init__(self) -> None:
        if not self.is_causal:
            raise ValueError("is_causal is false, and Stoker has no bidirectional attention")

    @classmethod
    def parse(cls, hf_config: Json) -> Self:
        """Parse config.json. A family whose file has several layouts first brings it into one."""
        return parse_config(hf_config, cls)


class DecoderConfig(BaseConfig, kw_only=True):
    """A text decoder's config. Each family subclasses it with its own keys and defaults."""

    norm_weight_offset: ClassVar[float] = 0  # 1 in families that store RMSNorm weights minus 1.
    supports_partial_rope: ClassVar[bool] = False  # Whether RoPE may cover only part of a head.
    default_mrope_section: ClassVar[tuple[int, ...]] = ()  # Empty in a family without M-RoPE.
    mrope_interleaved: ClassVar[bool] = False  # As in transformers, no key changes it.

    vocab_size: Count
    hidden_size: EvenSize
    intermediate_size: EvenSize
    num_hidden_layers: SmallCount
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: EvenSize | None = None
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
        if self.num_attention_heads % self.num_kv_heads:
            raise ValueError("num_key_value_heads does not divide num_attention_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"a head_dim of {self.head_size} cannot be rotated in pairs")
        for key in ("layer_types", "mlp_layer_types", "indexer_types", "index_topk_pattern"):
            per_layer = getattr(self, key, None)
            if per_layer is not None and len(per_layer) < self.num_hidden_layers:
                raise ValueError(f"{key} has fewer entries than num_hidden_layers")

    def unused_keys(self) -> dict[str, str]:
        """The family's keys that have no effect in this config, each with the reason."""
        return {}

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rope(self) -> RopeConfig:
        """The RoPE settings, from rope_scaling if it is set, and otherwise from rope_parameters."""
        parameters = self.rope_parameters or {}
        rope = self.parse_rope(self.rope_scaling or parameters)
        # transformers lets rope_scaling replace all of rope_parameters, even the trained values.
        for key in ("rope_theta", "partial_rotary_factor"):
            is_hidden = self.rope_scaling and key not in self.rope_scaling
            if is_hidden and parameters.get(key) not in (None, getattr(rope, key)):
                raise CheckpointError(
                    f"The model's config.json has a rope_scaling, which hides the {key} in its "
                    "rope_parameters.",
                    "Move the keys of rope_scaling into rope_parameters.",
                )
        return rope

    @property
    def ropes(self) -> dict[str, RopeConfig]:
        """The RoPE settings by layer type. The only key is "" if all layers have the same."""
        return {"": self.rope}

    @property
    def max_model_len(self) -> int:
        return self.rope.max_context_len(self.max_position_embeddings)

    def parse_rope(self, parameters: dict[str, Any]) -> RopeConfig:
        """Parse a mapping like rope_parameters. The config's top-level keys are the defaults."""
        fields: dict[str, Any] = {
            "rope_type": parameters.get("type") or "default",
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
            "original_max_position_embeddings": self.max_position_embeddings,
        }
        fields |= {key: value for key, value in parameters.items() if value is not None}
        if nested := [key for key, value in parameters.items() if isinstance(value, dict)]:
            raise CheckpointError(
                f"The model's rope_parameters has {nested[0]}, but its layers all have one rope."
            )
        if self.original_max_position_embeddings:
            fields["original_max_position_embeddings"] = self.original_max_position_embeddings
        if "truncate" in parameters and parameters["truncate"] is None:
            fields["truncate"] = False
        fields["mrope_interleaved"] = self.mrope_interleaved
        if not self.default_mrope_section or "mrope_section" not in fields:
            fields["mrope_section"] = self.default_mrope_section
        if self.default_mrope_section and fields["rope_type"] == "mrope":
            fields["rope_type"] = "default"
        rope = parse_config(fields, RopeConfig)
        if rope.partial_rotary_factor != 1 and not self.supports_partial_rope:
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

    def build_norm(self, scope: ParamScope, size: int | None = None) -> RMSNorm:
        """Build the family's RMSNorm, over `size` values or else the hidden size."""
        return RMSNorm(scope, size or self.hidden_size, self.rms_norm_eps, self.norm_weight_offset)


def layer_type_at(layer_types: Sequence[str] | None, layer_index: int, default: str) -> str:
    """A layer's entry in a per-layer list, or `default` if the config has no such list."""
    return layer_types[layer_index] if layer_types else default


def keys_shadowed_by(
    list_key: str, layer_types: Sequence[str] | None, *rule_keys: str
) -> dict[str, str]:
    """For `unused_keys`: the keys of a rule that a per-layer list replaces, if the list is set."""
    reason = f"{list_key} lists every layer. Override that too, if only with null"
    return dict.fromkeys(rule_keys, reason) if layer_types else {}
