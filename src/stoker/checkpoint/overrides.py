"""Merging --hf-overrides into config.json, so that an override wins over every other spelling."""

from typing import Any

Json = dict[str, Any]

# A model with images may have these at the top of config.json, in its text_config, or in both.
SHARED_KEYS = (
    "dtype",
    "torch_dtype",
    "eos_token_id",
    "quantization_config",
    "tie_word_embeddings",
)
OUTER_KEYS = ("architectures", "model_type", "auto_map")
ROPE_MAPPINGS = ("rope_parameters", "rope_scaling")
LAYER_TYPES = ("full_attention", "sliding_attention")

# The parts of a rope that describe the trained model, and so outlast a change of its scaling.
_TRAINED = ("rope_theta", "partial_rotary_factor")
# A key that an override may give, and one that would win over it in config.json.
_OTHER_SPELLINGS = (
    ("torch_dtype", "dtype"),
    ("num_experts", "num_local_experts"),
    ("n_routed_experts", "num_local_experts"),
    ("n_routed_experts", "num_experts"),
)


def apply_overrides(config: Json, overrides: Json) -> Json:
    text = overrides.get("text_config", {})
    if not (isinstance(config.get("text_config"), dict) and isinstance(text, dict)):
        return _merged(config, overrides)
    inward = {
        key: value
        for key, value in overrides.items()
        if key not in OUTER_KEYS and (key in config["text_config"] or not key.endswith("_config"))
    }
    outward = {key: value for key, value in text.items() if key in SHARED_KEYS}
    merged = _merged(config, overrides | outward | {"text_config": {}})
    return merged | {"text_config": _merged(config["text_config"], inward | text, config)}


def rope_type(rope: Json) -> Any:
    return rope.get("rope_type") or rope.get("type")


def _merged(config: Json, overrides: Json, outer: Json | None = None) -> Json:
    """Nested configs are patched key by key; any other value is replaced whole."""
    merged = dict(config)
    for key, value in overrides.items():
        nested = key.endswith("_config") and isinstance(config.get(key), dict)
        merged[key] = _merged(config[key], value) if nested and isinstance(value, dict) else value
    for given, other in _OTHER_SPELLINGS:
        if given in overrides and other in config and other not in overrides:
            merged[other] = overrides[given]

    rope_keys = (*ROPE_MAPPINGS, *_TRAINED, "rope_local_base_freq")
    mappings = [each.get(key) for each in (config, overrides) for key in ROPE_MAPPINGS]
    well_formed = all(isinstance(each, dict | None) for each in mappings)
    if not (well_formed and any(key in overrides for key in rope_keys)):
        return merged
    if str((outer or config).get("model_type")).startswith("gemma3"):
        return merged | _rope_by_layer_type(config, overrides)
    return merged | _rope(config, overrides)


def _rope(config: Json, overrides: Json) -> Json:
    rope = config.get("rope_parameters") or {}
    if config.get("rope_scaling"):
        rope = _only(rope, _TRAINED) | config["rope_scaling"]
    given = [overrides[key] for key in ROPE_MAPPINGS if key in overrides]
    rope = _patched(rope | _only(overrides, _TRAINED), given)
    changes = {"rope_parameters": rope, "rope_scaling": None}
    length = "original_max_position_embeddings"
    if length in config and any(length in each for each in given if each):
        changes[length] = rope.get(length)  # Outside the mapping, it would win.
    return changes


def _rope_by_layer_type(config: Json, overrides: Json) -> Json:
    """Gemma 3 has two ropes. An override that names neither is for the full-attention layers."""
    stored = config.get("rope_parameters") or {}
    if not all(isinstance(stored.get(kind), dict | None) for kind in LAYER_TYPES):
        return {}  # The family refuses it.
    ropes = {kind: dict(stored.get(kind) or {}) for kind in LAYER_TYPES}
    ropes["full_attention"] |= config.get("rope_scaling") or {}
    given: dict[str, list[Any]] = {kind: [] for kind in LAYER_TYPES}
    for mapping in (overrides[key] for key in ROPE_MAPPINGS if key in overrides):
        for kind, rope in by_layer_type(mapping).items():
            given[kind].append(rope)
    for kind, theta in zip(LAYER_TYPES, ("rope_theta", "rope_local_base_freq"), strict=True):
        if theta in overrides:
            ropes[kind]["rope_theta"] = overrides[theta]
        ropes[kind] = _patched(ropes[kind], given[kind])
    return {"rope_parameters": ropes, "rope_scaling": None}


def by_layer_type(mapping: Json | None) -> dict[str, Json | None]:
    """An override of Gemma 3's ropes, for each kind of layer that it changes."""
    if mapping and all(k in LAYER_TYPES and isinstance(v, dict | None) for k, v in mapping.items()):
        return mapping
    return {"full_attention": mapping}


def _patched(rope: Json, overrides: list[Json | None]) -> Json:
    """An override with a type replaces the scaling, and a null removes it. Others adjust it."""
    given = {key: value for each in overrides for key, value in (each or {}).items()}
    if rope_type(given):
        return _only(rope, _TRAINED) | given | {"rope_type": rope_type(given)}
    if overrides and not given:
        return _only(rope, _TRAINED)
    return rope | given


def _only(mapping: Json, keys: tuple[str, ...]) -> Json:
    return {key: mapping[key] for key in keys if key in mapping}
