"""Validates --hf-overrides: a key that would change nothing is refused, and not ignored."""

import difflib
from collections.abc import Collection
from typing import NoReturn

from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.overrides import (
    OUTER_KEYS,
    ROPE_MAPPINGS,
    SHARED_KEYS,
    rope_type,
    split_by_layer_type,
)
from stoker.config import DTYPE_BYTES
from stoker.config.validation import normalize_key, safe_key_name
from stoker.errors import UsageError
from stoker.models.config import BaseConfig, DecoderConfig
from stoker.models.layers.rotary_embedding import RopeConfig

# Read by the code that chooses the family, the dtype, the quantization and the EOS tokens.
READ_ELSEWHERE = (*OUTER_KEYS, *SHARED_KEYS, "compression_config")


def check_overrides(overrides: Json, config: BaseConfig) -> None:
    """Raise a UsageError for any override that the family's config does not read.

    `config` was parsed with the overrides already applied.
    """
    text_config = getattr(config, "text_config", config)
    assert isinstance(text_config, DecoderConfig)
    known = {*config.__struct_fields__, *text_config.__struct_fields__, *READ_ELSEWHERE}
    check_keys(overrides, known, "")
    _check_text_model(overrides, text_config)
    for name, nested in overrides.items():
        sub_config = getattr(config, name, None)
        if isinstance(sub_config, BaseConfig) and isinstance(nested, dict):
            shared = SHARED_KEYS if sub_config is text_config else ()
            check_keys(nested, {*sub_config.__struct_fields__, *shared}, f"{name}.")
            if sub_config is text_config:
                _check_text_model(nested, text_config)


def _check_text_model(overrides: Json, config: DecoderConfig) -> None:
    """Refuse keys that other settings make irrelevant, and bad dtype or RoPE overrides."""
    for key, reason in config.unused_keys().items():
        is_switched_off = overrides.get(key) is None or overrides[key] is False
        if not is_switched_off:
            raise UsageError(f"--hf-overrides: {key} would change nothing, since {reason}.")
    for key in ("dtype", "torch_dtype"):
        if overrides.get(key) not in (None, *DTYPE_BYTES):
            raise UsageError(f"--hf-overrides: {key} must be one of {', '.join(DTYPE_BYTES)}.")
    if all(map(overrides.get, ROPE_MAPPINGS)):
        _check_rope_mappings_agree(*(overrides[name] for name in ROPE_MAPPINGS))
    ropes = config.ropes
    for name in filter(overrides.get, ROPE_MAPPINGS):
        by_type = split_by_layer_type(overrides[name]) if len(ropes) > 1 else {"": overrides[name]}
        for layer_type, mapping in by_type.items():
            _check_rope(name, mapping or {}, ropes[layer_type])


def _check_rope_mappings_agree(parameters: Json, scaling: Json) -> None:
    """Refuse rope_parameters and rope_scaling that differ, since one would overrule the other."""
    first, second = ({**rope, "rope_type": rope_type(rope)} for rope in (parameters, scaling))
    for key, value in first.items():
        if value is not None and second.get(key) not in (None, value):
            raise UsageError(
                f"--hf-overrides: rope_parameters and rope_scaling differ in {safe_key_name(key)}.",
                "Give only one of them.",
            )


def _check_rope(name: str, mapping: Json, rope: RopeConfig) -> None:
    """Refuse the keys of a RoPE override that its rope_type does not read."""
    check_keys(mapping, {*RopeConfig.__struct_fields__, "type"}, f"{name}.")
    for key in rope.unused_keys():
        if mapping.get(key) is not None:
            raise UsageError(
                f"--hf-overrides: {name}.{key} would change nothing, since the rope_type is "
                f"{rope.rope_type}.",
                "Give a rope_type that uses it, or leave it out.",
            )


def check_keys(mapping: Json, known: Collection[str], prefix: str) -> None:
    for key in mapping:
        if key not in known:
            _refuse_key(key, known, prefix)


def _refuse_key(key: str, known: Collection[str], prefix: str) -> NoReturn:
    """Raise the error for an unknown key, and suggest the nearest known one."""
    spellings = {normalize_key(name): name for name in known}
    nearest = difflib.get_close_matches(normalize_key(key), spellings, n=1, cutoff=0.8)
    raise UsageError(
        f"--hf-overrides: nothing reads {prefix}{safe_key_name(key)} for this model.",
        f"Did you mean {spellings[nearest[0]]}?" if nearest else "Leave it out.",
    )
