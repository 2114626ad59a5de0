"""Reads the dtype that config.json names."""

from pathlib import Path

from stoker.checkpoint.hf_config import Json, get_shared_value, read_hf_config
from stoker.config import DTYPE_BYTES, Dtype, ModelConfig


def dtype_needs_weights(model: ModelConfig, directory: Path) -> bool:
    """Whether only the tensors tell the dtype, so they must be downloaded before planning."""
    if model.dtype or model.dummy_weights:
        return False
    return dtype_in_config(read_hf_config(directory, model)) is None


def dtype_in_config(hf_config: Json) -> Dtype | None:
    named = get_shared_value(hf_config, "dtype") or get_shared_value(hf_config, "torch_dtype")
    return next((dtype for dtype in DTYPE_BYTES if dtype == named), None)
