"""A model's config.json, with the operator's overrides, and what every family reads alike."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from stoker.checkpoint.files import read_object
from stoker.checkpoint.overrides import apply_overrides
from stoker.config import ModelConfig
from stoker.errors import CheckpointError

Json = dict[str, Any]
T = TypeVar("T")


def read_description(folder: Path, model: ModelConfig) -> Json:
    return apply_overrides(read_object(folder / "config.json"), model.hf_overrides)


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
