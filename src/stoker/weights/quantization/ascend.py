"""Ascend msModelSlim's W8A8 and W4A8 formats. A file beside config.json lists each tensor's."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from stoker.checkpoint.hf_config import Json
from stoker.checkpoint.tensors import FLOAT_BYTES, StoredTensor
from stoker.ops.interface.quantization import Packing, QuantSpec
from stoker.weights.quantization.base import (
    QuantConfig,
    QuantizedLinear,
    StoredLinear,
    matrix_shape,
    refuse_format,
    resolve_group_size,
)
from stoker.weights.reading import read_tensor

_INT8_TYPES = ("W8A8", "W8A8_DYNAMIC", "W8A8_MIX")
_INT4_TYPE = "W4A8_DYNAMIC"
# Precomputed sums and static scales that only Ascend's own kernels need.
_UNUSED_TENSORS = ("input_scale", "input_offset", "deq_scale", "quant_bias", "scale_bias")


class AscendConfig(QuantConfig):
    """The settings in quant_model_description.json. Scales are per output channel."""

    name = "ascend"

    def __init__(self, settings: Json) -> None:
        self._quant_types = {key: kind for key, kind in settings.items() if key.endswith(".weight")}
        used_types = set(map(str, self._quant_types.values()))
        if unsupported := used_types - {"FLOAT", _INT4_TYPE, *_INT8_TYPES}:
            refuse_format(f"msModelSlim's {min(unsupported)}")
        if _INT4_TYPE in used_types and settings.get("group_size"):
            refuse_format(f"msModelSlim's {_INT4_TYPE} in groups")
        self._packs_int4 = settings.get("version") == "1.0.0"  # Two rows in each byte.

    def estimate_spec(self, aliases: Sequence[str], in_features: int) -> QuantSpec | None:
        listed = (self._quant_types.get(f"{module}.weight") for module in aliases)
        quant_type = next(filter(None, listed), "FLOAT")
        if quant_type == "FLOAT":
            return None
        group_size = resolve_group_size(None, in_features)
        return QuantSpec(
            "int4" if quant_type == _INT4_TYPE else "int8", group_size, weight_only=False
        )

    def infer_shape(self, prefix: str, tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
        shape = matrix_shape(tensors.get("weight"))
        if shape and self._packs_int4 and self._quant_types.get(f"{prefix}weight") == _INT4_TYPE:
            return 2 * shape[0], shape[1]
        return shape

    def take_quantized(self, linear: StoredLinear) -> QuantizedLinear | None:
        quant_spec = self.estimate_spec([linear.prefix.removesuffix(".")], linear.in_features)
        if quant_spec is None or linear.dtype_of("weight") in FLOAT_BYTES:
            return None
        is_packed = self._packs_int4 and quant_spec.qtype == "int4"
        packing: Packing = "row_pairs" if is_packed else "bytes"
        stored_rows = linear.out_features // 2 if is_packed else linear.out_features
        qweight = linear.take("weight", (stored_rows, linear.in_features), dtypes=["I8"])
        if linear.has("deq_scale") and not linear.has("weight_scale"):
            read_scales = _take_static_scales(linear)
        else:
            read_scales = _take_weight_scales(linear)
        read_zeros = None
        if linear.has("weight_offset"):
            offsets = linear.take("weight_offset", (linear.out_features, 1), (linear.out_features,))
            read_zeros = partial(read_tensor, offsets)
        linear.discard(*_UNUSED_TENSORS)
        return QuantizedLinear(linear, quant_spec, packing, qweight, read_scales, read_zeros)


def _take_weight_scales(linear: StoredLinear) -> Callable[[], Tensor]:
    scales = linear.take("weight_scale", (linear.out_features, 1), (linear.out_features,))
    return lambda: read_tensor(scales).view(linear.out_features, 1)


def _take_static_scales(linear: StoredLinear) -> Callable[[], Tensor]:
    """Recover the weight scales of static W8A8, whose deq_scale includes the input's scale."""
    deq_scale = linear.take("deq_scale", (linear.out_features,), dtypes=["F32", "I64"])
    input_scale = linear.take("input_scale", (1,), ())

    def read_scales() -> Tensor:
        combined = read_tensor(deq_scale)
        if combined.dtype == torch.int64:  # Float16 models keep a float32's bits in the low half.
            combined = combined.view(torch.float32)[::2]
        return combined[:, None] / read_tensor(input_scale).float()

    return read_scales
