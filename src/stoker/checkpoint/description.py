"""A model's config.json, with the operator's overrides, and what every family reads alike."""

import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stoker.checkpoint.files import read_object
from stoker.checkpoint.overrides import apply_overrides
from stoker.config import DTYPE_BYTES, Dtype, ModelConfig
from stoker.errors import CheckpointError, UsageError
from stoker.setting_checks import fold, key_name

Json = dict[str, Any]
T = TypeVar("T")

# Keys that only a text model reads, wherever config.json has them, and that it often leaves out.
_TEXT_KEYS = ("rope_scaling", "rope_parameters", "rope_theta", "max_position_embeddings")
_DTYPE_KEYS = ("dtype", "torch_dtype")


def read_description(folder: Path, model: ModelConfig) -> Json:
    return apply_overrides(read_object(folder / "config.json"), model.hf_overrides)


def check_overrides(folder: Path, model: ModelConfig) -> list[str]:
    """Refuses a key of config.json in another spelling, and returns warnings of other doubts."""
    return list(_doubts(read_object(folder / "config.json"), model.hf_overrides))


def parse(description: Json, kind: type[T]) -> T:
    try:
        return msgspec.convert(description, kind)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The model's config.json is not usable: {error}.") from None


def shared_value(description: Json, key: str) -> Any:
    """A model with pictures may give it for the whole, or only for its text."""
    text = description.get("text_config")
    nested = text.get(key) if isinstance(text, dict) else None
    return nested if description.get(key) is None else description[key]


def choose_dtype(description: Json, model: ModelConfig) -> Dtype:
    if model.dtype is not None:
        return model.dtype
    stored = shared_value(description, "dtype") or shared_value(description, "torch_dtype")
    return next((dtype for dtype in DTYPE_BYTES if dtype == stored), "float32")


def _doubts(base: Json, patch: Json) -> Iterator[str]:
    text = base.get("text_config")
    known = {*base, *(text if isinstance(text, dict) else ()), *_TEXT_KEYS, *_DTYPE_KEYS}
    spellings = {fold(key): key for key in known if not key.startswith("_")}
    for key, value in patch.items():
        if key in known:
            if key.endswith("_config") and isinstance(value, dict):
                yield from _doubts(base[key] if isinstance(base.get(key), dict) else {}, value)
            continue
        name = key_name(key)
        if fold(key) in spellings:
            raise UsageError(
                f"--hf-overrides: the key {name} is not known.",
                f"Did you mean {spellings[fold(key)]}?",
            )
        nearest = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        yield f"--hf-overrides: config.json has no {name}, so the model may not read it.{hint}"
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(rope := patch.get(key), dict):
            continue
        if "factor" in rope and not (rope.get("rope_type") or rope.get("type")):
            yield f"{key} replaces the model's own, and its factor needs a rope_type beside it."
        is_gemma = str(base.get("model_type")).startswith("gemma3")
        if key == "rope_parameters" and is_gemma and "full_attention" not in rope:
            yield "Gemma 3 reads rope_parameters only under full_attention and sliding_attention."
