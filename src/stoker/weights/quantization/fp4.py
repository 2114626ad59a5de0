"""NVFP4 and MXFP4 weights, as ModelOpt, compressed-tensors and gpt-oss store them.

All pack two E2M1 numbers in a byte. The type of the scales tells the two formats apart.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct
from torch import Tensor

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.checkpoint.tensors import StoredTensor
from stoker.intmath import ceil_div
from stoker.ops.interface.quantization import MXFP4, NVFP4, QuantSpec
from stoker.ops.reference.quantization import decode_scales
from stoker.weights.quantization.base import (
    ACTIVATION_TENSORS,
    E4M3,
    E8M0_DTYPES,
    QuantConfig,
    QuantizedLinear,
    StoredLinear,
    matrix_shape,
)
from stoker.weights.reading import read_tensor

_PACKED_NAMES = ("weight_packed", "weight")


class _Mxfp4Settings(Struct):
    """The quantization_config of gpt-oss."""

    modules_to_not_convert: list[str] = []


class Fp4Config(QuantConfig):
    """FP4 weights. `quant_spec` is the format that the settings name, and the tensors decide."""

    def __init__(self, quant_spec: QuantSpec) -> None:
        self.name = "nvfp4" if quant_spec == NVFP4 else "mxfp4"
        self._quant_spec = quant_spec

    def estimate_spec(self, aliases: Sequence[str], in_features: int) -> QuantSpec:
        return self._quant_spec

    def infer_shape(self, prefix: str, tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
        return infer_fp4_shape(tensors)

    def take_quantized(self, linear: StoredLinear) -> QuantizedLinear | None:
        return take_fp4(linear)


def parse_mxfp4(settings: Json) -> QuantConfig:
    """Parse the settings of transformers' `mxfp4` method, which quantizes only experts."""
    parsed = parse_config(settings, _Mxfp4Settings)
    quant_config = Fp4Config(MXFP4)
    quant_config.select_modules(include=["experts"], exclude=parsed.modules_to_not_convert)
    return quant_config


def infer_fp4_shape(tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
    """The outputs and inputs of a module's FP4 matrix, or None if it has none."""
    name = _find_packed(tensors)
    shape = matrix_shape(tensors[name]) if name else None
    return (shape[0], 2 * shape[1]) if shape else None


def take_fp4(linear: StoredLinear) -> QuantizedLinear | None:
    """Take a layer's FP4 tensors out of `linear`. None if it has none."""
    name = _find_packed(linear.tensors)
    if name is None:
        return None
    linear.discard(*ACTIVATION_TENSORS)
    out_features, in_features = linear.out_features, linear.in_features
    qweight = linear.take(name, (out_features, in_features // 2), dtypes=["U8"])
    is_mxfp4 = linear.dtype_of("weight_scale") in E8M0_DTYPES
    quant_spec = MXFP4 if is_mxfp4 else NVFP4
    scales = linear.take(
        "weight_scale",
        (out_features, ceil_div(in_features, quant_spec.group_size)),
        dtypes=[E4M3, *E8M0_DTYPES],
    )
    return QuantizedLinear(
        linear,
        quant_spec,
        "column_pairs",
        qweight,
        read_scales=lambda: decode_scales(read_tensor(scales), quant_spec),
        read_global_scale=None if is_mxfp4 else _take_global_scale(linear, name),
    )


def _find_packed(tensors: dict[str, StoredTensor]) -> str | None:
    """The name of the tensor that holds pairs of E2M1 numbers, if there is one."""
    found = (name for name in _PACKED_NAMES if name in tensors and tensors[name].dtype == "U8")
    return next(found, None)


def _take_global_scale(linear: StoredLinear, packed_name: str) -> Callable[[], Tensor]:
    """Take NVFP4's scale of the whole matrix. compressed-tensors stores its reciprocal."""
    if packed_name == "weight_packed":
        divisor = linear.take("weight_global_scale", (1,), ())
        return lambda: 1 / read_tensor(divisor).float()
    multiplier = linear.take("weight_scale_2", (), (1,))
    return lambda: read_tensor(multiplier).float()
