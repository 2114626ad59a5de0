"""The precision in which a model runs."""

import math
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from stoker.checkpoint.description import Json, read_description, shared_value
from stoker.checkpoint.tensors import has_shards, read_headers
from stoker.config import DTYPE_BYTES, Dtype, ModelConfig

_TENSOR_TYPES: dict[str, Dtype] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
# Their activations pass float16's largest value.
_OVERFLOW_FLOAT16 = ("gemma3", "gemma3_text", "glm4")


class Precision(NamedTuple):
    dtype: Dtype
    notice: str = ""  # Why, if neither --dtype nor config.json names this one.


def choose_dtype(
    description: Json, model: ModelConfig, folder: Path, *, accelerator: bool
) -> Precision:
    dtype, notice = model.dtype or _named(description), ""
    if dtype is None and (dtype := _of_tensors(model, folder)):
        notice = f"{model.name} runs in {dtype}, as its tensors are: config.json names no dtype."
    dtype = dtype or "float32"
    if dtype == "float32" and accelerator and model.dtype is None:
        return Precision(
            "bfloat16",
            f"{model.name} runs in bfloat16, since float32 takes twice the memory and no tensor "
            "cores. Pass --dtype float32 to keep it.",
        )
    if dtype == "float16" and description.get("model_type") in _OVERFLOW_FLOAT16:
        return Precision(
            "bfloat16",
            f"{model.name} runs in bfloat16 and not float16, in which "
            f"{description['model_type']} models overflow.",
        )
    return Precision(dtype, notice)


def dtype_needs_weights(model: ModelConfig, folder: Path) -> bool:
    """Whether only the tensors can tell the dtype, so that they must be here before the plan."""
    return not (model.dtype or model.dummy_weights or _named(read_description(folder, model)))


def _named(description: Json) -> Dtype | None:
    named = shared_value(description, "dtype") or shared_value(description, "torch_dtype")
    return next((dtype for dtype in DTYPE_BYTES if dtype == named), None)


def _of_tensors(model: ModelConfig, folder: Path) -> Dtype | None:
    """The float type that holds the most values. Norms and scales are often wider than the rest."""
    if model.dummy_weights or not has_shards(folder):
        return None
    values = Counter[Dtype]()
    for tensor in read_headers(folder).values():
        if tensor.dtype in _TENSOR_TYPES:
            values[_TENSOR_TYPES[tensor.dtype]] += math.prod(tensor.shape)
    return max(values, key=values.__getitem__, default=None)
