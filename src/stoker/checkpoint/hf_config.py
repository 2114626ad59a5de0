"""Reads a model's config.json (the HF config), with --hf-overrides applied."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stoker.checkpoint.files import read_json_object
from stoker.checkpoint.overrides import apply_overrides
from stoker.config import ModelConfig
from stoker.errors import CheckpointError

Json = dict[str, Any]
T = TypeVar("T")


def read_hf_config(directory: Path, model: ModelConfig) -> Json:
    """Read config.json as plain JSON, and apply the model's --hf-overrides."""
    return apply_overrides(read_json_object(directory / "config.json"), model.hf_overrides)


def parse_config(hf_config: Json, struct_type: type[T]) -> T:
    """Convert part of config.json to a struct. A mismatch is a CheckpointError naming the key."""
    try:
        return msgspec.convert(hf_config, struct_type)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The model's config.json is not usable: {error}.") from None


def get_shared_value(hf_config: Json, key: str) -> Any:
    """Get a key from the top level of config.json, or else from a multimodal `text_config`."""
    text_config = hf_config.get("text_config")
    nested = text_config.get(key) if isinstance(text_config, dict) else None
    return nested if hf_config.get(key) is None else hf_config[key]
