"""A model's config.json, with the operator's overrides, and what every family reads alike."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stoker.checkpoint.files import read_object
from stoker.config import DTYPE_BYTES, Dtype, ModelConfig
from stoker.errors import CheckpointError

Json = dict[str, Any]
T = TypeVar("T")


def read_description(folder: Path, model: ModelConfig) -> Json:
    return _merged(read_object(folder / "config.json"), model.hf_overrides)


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


def _merged(base: Json, patch: Json) -> Json:
    """Nested configs are patched key by key; any other value is replaced whole."""
    merged = dict(base)
    for key, value in patch.items():
        nested = key.endswith("_config") and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if nested and isinstance(value, dict) else value
    return merged
