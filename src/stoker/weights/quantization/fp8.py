"""FP8 (E4M3) weights, with a scale per tensor, per output channel or per block."""

from collections.abc import Sequence
from typing import Annotated

import torch
from msgspec import Meta, Struct
from torch import Tensor

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.checkpoint.tensors import FLOAT_BYTES, StoredTensor
from stoker.config import Dtype
from stoker.ops.interface.quantization import PANEL, QuantizedTensor, QuantSpec
from stoker.weights.quantization.base import (
    ACTIVATION_TENSORS,
    E4M3,
    QuantConfig,
    QuantizedLinear,
    StoredLinear,
    matrix_shape,
    resolve_group_size,
)
from stoker.weights.quantization.scale_grid import ScaleGrid
from stoker.weights.reading import select_shard
from stoker.weights.sharding import ShardSpec

MXFP8_BLOCK_SHAPE = (1, 32)

PositiveInt = Annotated[int, Meta(ge=1)]

# All of these are multipliers, weight_scale_inv too.
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")


class _Fp8Settings(Struct):
    """The quantization_config of an FP8 checkpoint."""

    weight_block_size: tuple[PositiveInt, PositiveInt] | None = None
    ignored_layers: list[str] = []
    modules_to_not_convert: list[str] = []


class Fp8Config(QuantConfig):
    """FP8 weights, whose scales are floats or powers of two (E8M0)."""

    name = "fp8"

    def __init__(self, settings: Json) -> None:
        parsed = parse_config(settings, _Fp8Settings)
        self._block_shape = parsed.weight_block_size
        self.select_modules(exclude=parsed.ignored_layers + parsed.modules_to_not_convert)

    def estimate_spec(self, aliases: Sequence[str], in_features: int) -> QuantSpec:
        return estimate_fp8_spec(self._block_shape or (PANEL, in_features), in_features)

    def infer_shape(self, prefix: str, tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
        return matrix_shape(tensors.get("weight"))

    def take_quantized(self, linear: StoredLinear) -> QuantizedLinear | None:
        if linear.dtype_of("weight") in (None, *FLOAT_BYTES):
            return None
        linear.discard(*ACTIVATION_TENSORS)
        qweight = linear.take("weight", (linear.out_features, linear.in_features), dtypes=[E4M3])
        scale_name = next(filter(linear.has, _SCALE_NAMES), "weight_scale")
        grid = ScaleGrid(linear, scale_name, [self._block_shape])
        quant_spec = grid.complete_spec(QuantSpec("fp8", 0))
        return QuantizedLinear(
            linear, quant_spec, "bytes", qweight, grid.read_scales, block_rows=grid.block_rows
        )


def estimate_fp8_spec(block_shape: tuple[int, int], in_features: int) -> QuantSpec:
    """The spec of FP8 weights with a scale for each block of this shape."""
    group_size = resolve_group_size(block_shape[1], in_features)
    scale_dtype: Dtype = "bfloat16" if block_shape == MXFP8_BLOCK_SHAPE else "float32"
    return QuantSpec("fp8", group_size, scale_dtype, panel_scales=block_shape[0] % PANEL == 0)


def quantize_to_fp8(
    rows: Tensor, quant_spec: QuantSpec, columns: ShardSpec | None = None
) -> QuantizedTensor:
    """Round float rows to FP8, with a scale for each, and keep only `columns` if they are given.

    A weight that is not finite gives a NaN.
    """
    rows = rows.float()
    scales = rows.abs().amax(1, keepdim=True) / torch.finfo(torch.float8_e4m3fn).max
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
    if columns:
        rows = select_shard(rows, columns)
    qweight = (rows / scales).to(torch.float8_e4m3fn)
    return QuantizedTensor(quant_spec, "bytes", rows.shape[1], qweight, scales)
