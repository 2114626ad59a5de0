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

# The model types that are another architecture under a new name, which transformers does not know.
_RENAMED_MODEL_TYPES = {"kimi_k2": "deepseek_v3"}


def read_hf_config(directory: Path, model: ModelConfig) -> Json:
    """Read config.json as plain JSON, and apply the model's --hf-overrides."""
    hf_config = apply_overrides(read_json_object(directory / "config.json"), model.hf_overrides)
    if model_type := _RENAMED_MODEL_TYPES.get(str(hf_config.get("model_type"))):
        hf_config["model_type"] = model_type
    return hf_config


def parse_config(hf_config: Json, struct_type: type[T], file_name: str = "config.json") -> T:
    """Convert part of config.json to a struct. A mismatch is a CheckpointError naming the key."""
    try:
        return msgspec.convert(hf_config, struct_type)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The model's {file_name} is not usable: {error}.") from None


def get_shared_value(hf_config: Json, key: str) -> Any:
    """Get a key from the top level of config.json, or else from a multimodal `text_config`."""
    text_config = hf_config.get("text_config")
    nested = text_config.get(key) if isinstance(text_config, dict) else None
    return nested if hf_config.get(key) is None else hf_config[key]
