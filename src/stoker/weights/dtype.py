"""Chooses the dtype in which a model runs, which resolves `--dtype auto`."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from stoker.checkpoint.dtype import dtype_in_config
from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.pooling import ENCODER_TYPES
from stoker.checkpoint.tensors import FLOAT_DTYPES, has_shards
from stoker.config import Dtype, ModelConfig
from stoker.weights.headers import read_headers

# Their activations exceed float16's largest value.
_FLOAT16_OVERFLOW_FAMILIES = ("gemma2", "gemma3", "gemma3_text", "glm4")


class DtypeChoice(NamedTuple):
    """A model's dtype, and a notice to log if it is not the one that was asked for."""

    dtype: Dtype
    notice: str = ""  # Explains the choice, if neither --dtype nor config.json names this dtype.


def choose_dtype(
    hf_config: Json, model: ModelConfig, directory: Path, *, accelerator: bool
) -> DtypeChoice:
    """Take the dtype from --dtype, config.json or the tensors, in that order.

    bfloat16 replaces an implicit float32 on an accelerator, and float16 where that overflows. An
    encoder takes float16 there, as in vLLM: its activations are small, and need the precision.
    """
    dtype = model.dtype or dtype_in_config(hf_config)
    notice = ""
    if dtype is None and (dtype := _dtype_of_tensors(model, directory)):
        notice = f"{model.name} runs in {dtype}, the dtype of its tensors: config.json names none."
    if dtype is None:  # No tensors are at hand. Quantized checkpoints have 16-bit floats.
        dtype = "bfloat16" if hf_config.get("quantization_config") else "float32"
    if dtype == "float32" and accelerator and model.dtype is None:
        dtype = "float16" if hf_config.get("model_type") in ENCODER_TYPES else "bfloat16"
        return DtypeChoice(
            dtype,
            f"{model.name} runs in {dtype}, since float32 takes twice the memory and uses no "
            "tensor cores. Pass --dtype float32 to keep it.",
        )
    if dtype == "float16" and hf_config.get("model_type") in _FLOAT16_OVERFLOW_FAMILIES:
        return DtypeChoice(
            "bfloat16",
            f"{model.name} runs in bfloat16 and not float16, in which "
            f"{hf_config['model_type']} models overflow.",
        )
    return DtypeChoice(dtype, notice)


def _dtype_of_tensors(model: ModelConfig, directory: Path) -> Dtype | None:
    """The float dtype that holds the most values. Norms and scales often have a wider one."""
    if model.dummy_weights or not has_shards(directory):
        return None
    value_counts = Counter[Dtype]()
    for tensor in read_headers(directory).values():
        if tensor.dtype in FLOAT_DTYPES:
            value_counts[FLOAT_DTYPES[tensor.dtype]] += math.prod(tensor.shape)
    return max(value_counts, key=value_counts.__getitem__, default=None)
