"""Merges --hf-overrides into config.json. An override wins over every alias of its key."""

from typing import Any

Json = dict[str, Any]

# A multimodal model may have these at the top of config.json, in its text_config, or in both.
SHARED_KEYS = (
    "dtype",
    "torch_dtype",
    "eos_token_id",
    "quantization_config",
    "tie_word_embeddings",
)
OUTER_KEYS = ("architectures", "model_type", "auto_map")  # Never passed down to text_config.
ROPE_MAPPINGS = ("rope_parameters", "rope_scaling")
LAYER_TYPES = ("full_attention", "sliding_attention")

# The RoPE keys that describe the trained model, and are kept when the scaling is replaced.
_TRAINED_ROPE_KEYS = (
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
    "llama_4_scaling_beta",
)
_ROPE_KEYS = (*ROPE_MAPPINGS, *_TRAINED_ROPE_KEYS, "rope_local_base_freq")
# These have RoPE settings for each type of layer, even where config.json spells them as one.
_LAYERED_ROPE_FAMILIES = ("gemma3", "olmo3")
# Pairs of a key that an override may give, and an alias in config.json that would win over it.
_KEY_ALIASES = (
    ("torch_dtype", "dtype"),
    ("num_experts", "num_local_experts"),
    ("n_routed_experts", "num_local_experts"),
    ("n_routed_experts", "num_experts"),
)


def apply_overrides(config: Json, overrides: Json) -> Json:
    """Return the config with the overrides applied. Top-level ones also reach `text_config`."""
    text_overrides = overrides.get("text_config", {})
    if not (isinstance(config.get("text_config"), dict) and isinstance(text_overrides, dict)):
        return _merge(config, overrides)
    for_text_config = {
        key: value
        for key, value in overrides.items()
        if key not in OUTER_KEYS and (key in config["text_config"] or not key.endswith("_config"))
    }
    for_top_level = {key: value for key, value in text_overrides.items() if key in SHARED_KEYS}
    for_top_level = overrides | for_top_level | {"text_config": {}}
    if not any(config.get(key) for key in ROPE_MAPPINGS):  # transformers would fail on them there.
        for_top_level = {key: for_top_level[key] for key in for_top_level if key not in _ROPE_KEYS}
    merged = _merge(config, for_top_level)
    return merged | {
        "text_config": _merge(config["text_config"], for_text_config | text_overrides, config)
    }


def rope_type(rope: Json) -> Any:
    """The type of a RoPE mapping, under its current key or its older one."""
    return rope.get("rope_type") or rope.get("type")


def _merge(config: Json, overrides: Json, outer: Json | None = None) -> Json:
    """Patch nested configs key by key, replace any other value whole, and merge RoPE settings."""
    merged = dict(config)
    for key, value in overrides.items():
        is_nested = key.endswith("_config") and isinstance(config.get(key), dict)
        merged[key] = _merge(config[key], value) if is_nested and isinstance(value, dict) else value
    for key, alias in _KEY_ALIASES:
        if key in overrides and alias in config and alias not in overrides:
            merged[alias] = overrides[key]

    mappings = [each.get(key) for each in (config, overrides) for key in ROPE_MAPPINGS]
    is_well_formed = all(isinstance(each, dict | None) for each in mappings)
    if not (is_well_formed and any(key in overrides for key in _ROPE_KEYS)):
        return merged
    if str((outer or config).get("model_type")).startswith(_LAYERED_ROPE_FAMILIES):
        return merged | _override_layered_ropes(config, overrides)
    if any(map(_is_by_layer_type, mappings)):
        merged.pop("rope_scaling", None)  # Even a null would replace transformers' rope_parameters.
        return merged | {"rope_parameters": _override_ropes_by_layer_type(config, overrides)}
    return merged | _override_rope(config, overrides)


def _override_rope(config: Json, overrides: Json) -> Json:
    """The keys to set so that rope_parameters alone holds the overridden RoPE settings."""
    rope = config.get("rope_parameters") or {}
    if config.get("rope_scaling"):
        rope = _select_keys(rope, _TRAINED_ROPE_KEYS) | config["rope_scaling"]
    updates = [overrides[key] for key in ROPE_MAPPINGS if key in overrides]
    rope = _patch_rope(rope | _select_keys(overrides, _TRAINED_ROPE_KEYS), updates)
    changes = {"rope_parameters": rope, "rope_scaling": None}
    length_key = "original_max_position_embeddings"
    if length_key in config and any(length_key in each for each in updates if each):
        changes[length_key] = rope.get(length_key)  # The top-level key would win otherwise.
    return changes


def _is_by_layer_type(mapping: Json | None) -> bool:
    """Whether a RoPE mapping holds a mapping for each type of layer."""
    values = (mapping or {}).values()
    return any(values) and all(isinstance(each, dict | None) for each in values)


def _override_ropes_by_layer_type(config: Json, overrides: Json) -> Json:
    """The overridden rope_parameters of a model that has them for each type of layer.

    A setting that names no type is for full attention. If the model has no such type, that setting
    stays at the top, where the model's own check of the overrides refuses it.
    """

    def split(mapping: Json | None) -> Json:
        return mapping if mapping and _is_by_layer_type(mapping) else {"full_attention": mapping}

    ropes = dict(split(config.get("rope_parameters")))
    if scaling := config.get("rope_scaling"):
        ropes |= {
            key: (ropes.get(key) or {}) | (rope or {}) for key, rope in split(scaling).items()
        }
    given = [overrides[key] for key in ROPE_MAPPINGS if key in overrides]
    if trained := _select_keys(overrides, _TRAINED_ROPE_KEYS):
        given.insert(0, trained)
    for mapping in given:
        if not (_is_by_layer_type(mapping) or "full_attention" in ropes):
            return ropes | (mapping or {"rope_type": "default"})
        for layer_type, rope in split(mapping).items():
            ropes[layer_type] = _patch_rope(ropes.get(layer_type) or {}, [rope])
    return ropes


def _override_layered_ropes(config: Json, overrides: Json) -> Json:
    """Like `_override_rope`, for one of `_LAYERED_ROPE_FAMILIES`."""
    stored = config.get("rope_parameters") or {}
    if not all(isinstance(stored.get(layer_type), dict | None) for layer_type in LAYER_TYPES):
        return {}  # The family refuses it.
    ropes = {layer_type: dict(stored.get(layer_type) or {}) for layer_type in LAYER_TYPES}
    ropes["full_attention"] |= config.get("rope_scaling") or {}
    updates: dict[str, list[Any]] = {layer_type: [] for layer_type in LAYER_TYPES}
    for mapping in (overrides[key] for key in ROPE_MAPPINGS if key in overrides):
        for layer_type, rope in split_by_layer_type(mapping).items():
            updates[layer_type].append(rope)
    for layer_type, theta_key in zip(
        LAYER_TYPES, ("rope_theta", "rope_local_base_freq"), strict=True
    ):
        if theta_key in overrides:
            ropes[layer_type]["rope_theta"] = overrides[theta_key]
        ropes[layer_type] = _patch_rope(ropes[layer_type], updates[layer_type])
    return {"rope_parameters": ropes, "rope_scaling": None}


def split_by_layer_type(mapping: Json | None) -> dict[str, Json | None]:
    """Split a RoPE override by layer type. One that names no type is for full attention."""
    if mapping and all(k in LAYER_TYPES and isinstance(v, dict | None) for k, v in mapping.items()):
        return mapping
    return {"full_attention": mapping}


def _patch_rope(rope: Json, overrides: list[Json | None]) -> Json:
    """Apply RoPE overrides. One with a type replaces the scaling, and a null removes it.

    Any other override adjusts single keys.
    """
    updates = {key: value for each in overrides for key, value in (each or {}).items()}
    if rope_type(updates):
        return _select_keys(rope, _TRAINED_ROPE_KEYS) | updates | {"rope_type": rope_type(updates)}
    if overrides and not updates:
        return _select_keys(rope, _TRAINED_ROPE_KEYS)
    return rope | updates


def _select_keys(mapping: Json, keys: tuple[str, ...]) -> Json:
    return {key: mapping[key] for key in keys if key in mapping}
