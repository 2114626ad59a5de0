"""The compressed-tensors and FP8 formats, which both store a grid of scales beside each weight."""

from collections.abc import Callable, Sequence
from typing import Annotated

from msgspec import Meta, Struct
from torch import Tensor

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.checkpoint.tensors import FLOAT_BYTES, FLOAT_DTYPES, StoredTensor
from stoker.intmath import ceil_div
from stoker.ops.interface.quantization import PANEL, Packing, QuantSpec
from stoker.ops.reference.quantization import unpack_words
from stoker.weights.quantization.base import (
    ModuleMatcher,
    QuantConfig,
    QuantizedLinear,
    StoredLinear,
    matrix_shape,
    refuse_format,
    resolve_group_size,
)
from stoker.weights.reading import read_tensor

_PositiveInt = Annotated[int, Meta(ge=1)]
_BlockShape = tuple[int, int]  # The rows and columns that share a scale.

_SUPPORTED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")
_FP8 = "F8_E4M3"
# These are not needed: Stoker scales activations dynamically, which is finer than any stored scale.
_ACTIVATION_TENSORS = (
    "input_scale",
    "input_zero_point",
    "output_scale",
    "output_zero_point",
    "activation_scale",
    "qscale_act",
)
# All of these are multipliers, weight_scale_inv too.
_FP8_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")
_SCALE_DTYPES = (*FLOAT_BYTES, "F8_E8M0")


class _QuantArgs(Struct):
    """How a config group quantizes its weights, or its activations."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[_PositiveInt, _PositiveInt] | None = None

    @property
    def block_shape(self) -> _BlockShape | None:
        return (1, self.group_size) if self.group_size else self.block_structure


class _ConfigGroup(Struct):
    """An entry of config_groups: some modules, and how they are quantized."""

    targets: list[str] = []
    weights: _QuantArgs | None = None
    input_activations: _QuantArgs | None = None
    format: str | None = None


class _CompressedTensorsSettings(Struct):
    """The quantization_config of a compressed-tensors checkpoint."""

    config_groups: dict[str, _ConfigGroup] = {}
    format: str = "dense"
    ignore: list[str] = []
    sparsity_config: Json | None = None
    transform_config: Json | None = None


class _Fp8Settings(Struct):
    """The quantization_config of an FP8 checkpoint."""

    weight_block_size: tuple[_PositiveInt, _PositiveInt] | None = None
    ignored_layers: list[str] = []
    modules_to_not_convert: list[str] = []


class _ScaleGrid:
    """A layer's stored scales: one per tensor, per output channel, or per block of a given shape.

    The shape of the stored tensor tells which.
    """

    def __init__(
        self, linear: StoredLinear, name: str, block_shapes: list[_BlockShape | None]
    ) -> None:
        out_features, in_features = linear.out_features, linear.in_features
        candidates = [(out_features, in_features), (1, in_features)]
        candidates += [shape for shape in block_shapes if shape and shape[1] > 0]
        block_by_grid_shape = {
            (ceil_div(out_features, rows), ceil_div(in_features, columns)): (rows, columns)
            for rows, columns in candidates
        }
        shapes = [*reversed(block_by_grid_shape), (), (1,), (out_features,)]
        self.stored = linear.take(name, *shapes, dtypes=_SCALE_DTYPES)
        self.shape = (*self.stored.shape, 1, 1)[:2]
        self._out_features = out_features
        self.block_rows, block_columns = block_by_grid_shape[self.shape[0], self.shape[1]]
        self._group_size = resolve_group_size(block_columns, in_features)

    def complete_spec(self, quant_spec: QuantSpec) -> QuantSpec:
        """Fill in the fields of a spec that depend on the scales."""
        panel_scales = self.block_rows % PANEL == 0 and quant_spec.qtype == "fp8"
        scale_dtype = "float32" if panel_scales else FLOAT_DTYPES.get(self.stored.dtype, "float32")
        return quant_spec._replace(
            group_size=self._group_size, scale_dtype=scale_dtype, panel_scales=panel_scales
        )

    def read_scales(self) -> Tensor:
        return self.expand_rows(read_tensor(self.stored).float())

    def expand_rows(self, values: Tensor) -> Tensor:
        """Repeat a grid of scales or zero points, to give each output channel its own row."""
        expanded = values.reshape(self.shape).repeat_interleave(self.block_rows, 0)
        return expanded[: self._out_features]


class Fp8Config(QuantConfig):
    """FP8 (E4M3) weights, with a scale per tensor, per output channel or per block."""

    name = "fp8"

    def __init__(self, settings: Json) -> None:
        parsed = parse_config(settings, _Fp8Settings)
        self._block_shape = parsed.weight_block_size
        self.select_modules(exclude=parsed.ignored_layers + parsed.modules_to_not_convert)

    def estimate_spec(self, aliases: Sequence[str], in_features: int) -> QuantSpec:
        group_size = self._block_shape[1] if self._block_shape else None
        return QuantSpec("fp8", resolve_group_size(group_size, in_features), panel_scales=True)

    def infer_shape(self, prefix: str, tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
        return matrix_shape(tensors.get("weight"))

    def take_quantized(self, linear: StoredLinear) -> QuantizedLinear | None:
        if linear.dtype_of("weight") in (None, *FLOAT_BYTES):
            return None
        linear.discard(*_ACTIVATION_TENSORS)
        qweight = linear.take("weight", (linear.out_features, linear.in_features), dtypes=[_FP8])
        scale_name = next(filter(linear.has, _FP8_SCALE_NAMES), "weight_scale")
        grid = _ScaleGrid(linear, scale_name, [self._block_shape])
        quant_spec = grid.complete_spec(QuantSpec("fp8", 0))
        return QuantizedLinear(
            linear, quant_spec, "bytes", qweight, grid.read_scales, block_rows=grid.block_rows
        )


class CompressedTensorsConfig(QuantConfig):
    """llm-compressor's int4, int8 and FP8 weights, which may differ between config groups."""

    name = "compressed-tensors"

    def __init__(self, settings: Json) -> None:
        parsed = parse_config(settings, _CompressedTensorsSettings)
        if (sparsity := (parsed.sparsity_config or {}).get("format", "dense")) != "dense":
            refuse_format(f"compressed-tensors' {sparsity}")
        if parsed.transform_config:
            refuse_format("compressed-tensors' transforms (transform_config)")
        groups = parsed.config_groups.values()
        self._weight_args = [group.weights for group in groups if group.weights]
        for stored_format in {group.format or parsed.format for group in groups if group.weights}:
            if stored_format not in _SUPPORTED_FORMATS:
                refuse_format(f"compressed-tensors' format {stored_format}")
        for args in self._weight_args:
            if (args.type, args.num_bits) not in (("int", 4), ("int", 8), ("float", 8)):
                refuse_format(f"compressed-tensors' {args.type}{args.num_bits}")
        activation_args = [group.input_activations for group in groups]
        self._weight_only = not all(args and args.type == "int" for args in activation_args)
        targets = [target for group in groups if group.weights for target in group.targets]
        targets_a_class = any(target[:1].isupper() for target in targets)  # Such as Linear.
        self.select_modules(include=() if targets_a_class else targets, exclude=parsed.ignore)
        self._args_by_targets = [
            (ModuleMatcher(group.targets), group.weights) for group in groups if group.weights
        ]

    def estimate_spec(self, aliases: Sequence[str], in_features: int) -> QuantSpec | None:
        if not self._weight_args:
            return None
        candidates = (
            self._args_targeting(aliases) or self._args_targeting(["Linear"]) or self._weight_args
        )
        widest = max(candidates, key=lambda args: args.num_bits)
        block_columns = widest.block_shape[1] if widest.block_shape else None
        group_size = resolve_group_size(block_columns, in_features)
        if widest.type == "float":
            return QuantSpec("fp8", group_size)
        return QuantSpec(
            "int4" if widest.num_bits == 4 else "int8",
            group_size,
            "bfloat16",
            has_zeros=not widest.symmetric,
            weight_only=self._weight_only,
        )

    def infer_shape(self, prefix: str, tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
        packed_shape = matrix_shape(tensors.get("weight_packed"))
        if packed_shape is None:
            return matrix_shape(tensors.get("weight"))
        out_features, num_words = packed_shape
        bit_widths = {args.num_bits for args in self._weight_args if args.type == "int"} or {4}
        recorded = tensors.get("weight_shape")
        if len(bit_widths) > 1 and recorded and recorded.shape == (2,):
            return out_features, int(read_tensor(recorded)[1])
        return out_features, num_words * 32 // min(bit_widths)

    def take_quantized(self, linear: StoredLinear) -> QuantizedLinear | None:
        is_packed = linear.has("weight_packed")
        if not is_packed and linear.dtype_of("weight") in (None, *FLOAT_BYTES):
            return None
        linear.discard("weight_shape", *_ACTIVATION_TENSORS)
        out_features, in_features = linear.out_features, linear.in_features
        packing: Packing = "row_words" if is_packed else "bytes"
        if is_packed:
            bit_widths = [args.num_bits for args in self._weight_args] or [4]
            shapes = [(out_features, in_features * bits // 32) for bits in bit_widths]
            qweight = linear.take("weight_packed", *shapes, dtypes=["I32"])
            is_int4 = qweight.shape[1] == in_features // 8
        else:
            qweight = linear.take("weight", (out_features, in_features), dtypes=["I8", _FP8])
            is_int4 = all(args.num_bits == 4 for args in self._weight_args)
        grid = _ScaleGrid(linear, "weight_scale", [args.block_shape for args in self._weight_args])
        g_idx = None
        if linear.has("weight_g_idx"):
            g_idx = linear.take("weight_g_idx", (in_features,), dtypes=["I32", "I64"])
        if qweight.dtype == _FP8:
            quant_spec = QuantSpec("fp8", 0)
        else:
            may_be_asymmetric = not all(args.symmetric for args in self._weight_args)
            quant_spec = QuantSpec(
                "int4" if is_int4 else "int8",
                0,
                has_zeros=may_be_asymmetric and linear.has("weight_zero_point"),
                weight_only=self._weight_only,
            )
        read_zeros = self._take_zeros(linear, grid, quant_spec.bits)
        quant_spec = grid.complete_spec(quant_spec._replace(act_order=g_idx is not None))
        return QuantizedLinear(
            linear, quant_spec, packing, qweight, grid.read_scales, read_zeros, g_idx
        )

    def _args_targeting(self, aliases: Sequence[str]) -> list[_QuantArgs]:
        return [args for targets, args in self._args_by_targets if targets.matches(aliases)]

    def _take_zeros(
        self, linear: StoredLinear, grid: _ScaleGrid, bits: int
    ) -> Callable[[], Tensor] | None:
        """Take the zero points, packed or not, and return the function that reads them."""
        name = "weight_zero_point"
        if not linear.has(name) and any(args.symmetric for args in self._weight_args):
            return None
        if linear.dtype_of(name) != "I32":
            unpacked = linear.take(name, grid.stored.shape, dtypes=["I8", _FP8])
            return lambda: grid.expand_rows(read_tensor(unpacked).float())
        num_rows, num_groups = grid.shape
        packed = linear.take(name, (ceil_div(num_rows * bits, 32), num_groups), dtypes=["I32"])
        return lambda: grid.expand_rows(unpack_words(read_tensor(packed).T, bits).T[:num_rows])
