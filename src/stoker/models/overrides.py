"""Refusing a key of --hf-overrides that would change nothing."""

import difflib
from collections.abc import Collection
from typing import NoReturn

from stoker.checkpoint.overrides import (
    OUTER_KEYS,
    ROPE_MAPPINGS,
    SHARED_KEYS,
    Json,
    by_layer_type,
    rope_type,
)
from stoker.config import DTYPE_BYTES
from stoker.errors import UsageError
from stoker.models.config import BaseConfig, DecoderConfig
from stoker.models.rope import Rope
from stoker.setting_checks import fold, key_name

# Read by the code that chooses the family, the dtype, the quantization and the end tokens.
_READ_ELSEWHERE = (*OUTER_KEYS, *SHARED_KEYS, "compression_config")


def check_overrides(overrides: Json, config: BaseConfig) -> None:
    """`config` is the family's, with the overrides applied."""
    text = getattr(config, "text_config", config)
    assert isinstance(text, DecoderConfig)
    known = {*config.__struct_fields__, *text.__struct_fields__, *_READ_ELSEWHERE}
    _check_keys(overrides, known, "")
    _check_text_model(overrides, text)
    for name, nested in overrides.items():
        part = getattr(config, name, None)
        if isinstance(part, BaseConfig) and isinstance(nested, dict):
            shared = SHARED_KEYS if part is text else ()
            _check_keys(nested, {*part.__struct_fields__, *shared}, f"{name}.")
            if part is text:
                _check_text_model(nested, text)


def _check_text_model(overrides: Json, config: DecoderConfig) -> None:
    for key, reason in config.unused_keys().items():
        switched_off = overrides.get(key) is None or overrides[key] is False
        if not switched_off:
            raise UsageError(f"--hf-overrides: {key} would change nothing, since {reason}.")
    for key in ("dtype", "torch_dtype"):
        if overrides.get(key) not in (None, *DTYPE_BYTES):
            raise UsageError(f"--hf-overrides: {key} must be one of {', '.join(DTYPE_BYTES)}.")
    if all(map(overrides.get, ROPE_MAPPINGS)):
        _check_agreement(*(overrides[name] for name in ROPE_MAPPINGS))
    ropes = config.ropes
    for name in filter(overrides.get, ROPE_MAPPINGS):
        given = by_layer_type(overrides[name]) if len(ropes) > 1 else {"": overrides[name]}
        for layer_type, mapping in given.items():
            _check_rope(name, mapping or {}, ropes[layer_type])


def _check_agreement(parameters: Json, scaling: Json) -> None:
    """Both spellings change one rope, so one would overrule the other."""
    first, second = ({**rope, "rope_type": rope_type(rope)} for rope in (parameters, scaling))
    for key, value in first.items():
        if value is not None and second.get(key) not in (None, value):
            raise UsageError(
                f"--hf-overrides: rope_parameters and rope_scaling differ in {key_name(key)}.",
                "Give only one of them.",
            )


def _check_rope(name: str, given: Json, rope: Rope) -> None:
    # The three axes of Qwen's multimodal rope all hold a text token's position.
    known = {*Rope.__struct_fields__, "type", "mrope_section", "mrope_interleaved"}
    _check_keys(given, known, f"{name}.")
    for key in rope.unused_keys():
        if given.get(key) is not None:
            raise UsageError(
                f"--hf-overrides: {name}.{key} would change nothing, since the rope_type is "
                f"{rope.rope_type}.",
                "Give a rope_type that uses it, or leave it out.",
            )


def _check_keys(given: Json, known: Collection[str], prefix: str) -> None:
    for key in given:
        if key not in known:
            _refuse(key, known, prefix)


def _refuse(key: str, known: Collection[str], prefix: str) -> NoReturn:
    spellings = {fold(name): name for name in known}
    nearest = difflib.get_close_matches(fold(key), spellings, n=1, cutoff=0.8)
    raise UsageError(
        f"--hf-overrides: nothing reads {prefix}{key_name(key)} for this model.",
        f"Did you mean {spellings[nearest[0]]}?" if nearest else "Leave it out.",
    )
