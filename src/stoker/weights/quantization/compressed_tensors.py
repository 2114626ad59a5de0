"""The compressed-tensors format, which llm-compressor writes."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from torch import Tensor

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.checkpoint.tensors import FLOAT_BYTES, StoredTensor
from stoker.intmath import ceil_div
from stoker.ops.interface.quantization import MXFP4, NVFP4, Packing, QuantSpec
from stoker.ops.reference.quantization import unpack_words
from stoker.weights.quantization.base import (
    ACTIVATION_TENSORS,
    E4M3,
    ModuleMatcher,
    QuantConfig,
    QuantizedLinear,
    StoredLinear,
    matrix_shape,
    refuse_format,
    resolve_group_size,
)
from stoker.weights.quantization.fp4 import infer_fp4_shape, take_fp4
from stoker.weights.quantization.fp8 import PositiveInt, estimate_fp8_spec
from stoker.weights.quantization.scale_grid import BlockShape, ScaleGrid
from stoker.weights.reading import read_tensor

_SUPPORTED_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
)
_FP4_BY_GROUP_SIZE = {spec.group_size: spec for spec in (NVFP4, MXFP4)}


class _QuantArgs(Struct):
    """How a config group quantizes its weights, or its activations."""

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None

    @property
    def is_fp4(self) -> bool:
        return (self.type, self.num_bits) == ("float", 4)

    @property
    def block_shape(self) -> BlockShape | None:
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


class CompressedTensorsConfig(QuantConfig):
    """llm-compressor's int4, int8, FP8 and FP4 weights, which may differ between config groups."""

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
            if args.type not in ("int", "float") or args.num_bits not in (4, 8):
                refuse_format(f"compressed-tensors' {args.type}{args.num_bits}")
            if args.is_fp4 and args.group_size not in _FP4_BY_GROUP_SIZE:
                refuse_format(f"compressed-tensors' FP4 in groups of {args.group_size}")
        self._int_args = [args for args in self._weight_args if args.type == "int"]
        activation_args = [group.input_activations for group in groups]
        self._weight_only = not all(args and args.type == "int" for args in activation_args)
        targets = [target for group in groups if group.weights for target in group.targets]
        targets_a_class = any(target[:1].isupper() for target in targets)  # Such as Linear.
        self.select_modules(include=() if targets_a_class else targets, exclude=parsed.ignore)
        self._args_by_targets = [
            (ModuleMatcher(group.targets), group.weights) for group in groups if group.weights
        ]

    def is_listed(self, aliases: Sequence[str]) -> bool:
        return bool(self._args_targeting(aliases))

    def estimate_spec(self, aliases: Sequence[str], in_features: int) -> QuantSpec | None:
        if not self._weight_args:
            return None
        candidates = (
            self._args_targeting(aliases) or self._args_targeting(["Linear"]) or self._weight_args
        )
        widest = max(candidates, key=lambda args: args.num_bits)
        block_shape = widest.block_shape or (1, in_features)
        if widest.is_fp4:
            return _FP4_BY_GROUP_SIZE[block_shape[1]]
        if widest.type == "float":
            return estimate_fp8_spec(block_shape, in_features)
        return QuantSpec(
            "int4" if widest.num_bits == 4 else "int8",
            resolve_group_size(block_shape[1], in_features),
            "bfloat16",
            has_zeros=not widest.symmetric,
            weight_only=self._weight_only,
        )

    def infer_shape(self, prefix: str, tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
        if fp4_shape := infer_fp4_shape(tensors):
            return fp4_shape
        packed_shape = matrix_shape(tensors.get("weight_packed"))
        if packed_shape is None:
            return matrix_shape(tensors.get("weight"))
        out_features, num_words = packed_shape
        bit_widths = {args.num_bits for args in self._int_args} or {4}
        recorded = tensors.get("weight_shape")
        if len(bit_widths) > 1 and recorded and recorded.shape == (2,):
            return out_features, int(read_tensor(recorded)[1])
        return out_features, num_words * 32 // min(bit_widths)

    def take_quantized(self, linear: StoredLinear) -> QuantizedLinear | None:
        if fp4 := take_fp4(linear):
            linear.discard("weight_shape")
            return fp4
        is_packed = linear.has("weight_packed")
        if not is_packed and linear.dtype_of("weight") in (None, *FLOAT_BYTES):
            return None
        linear.discard("weight_shape", *ACTIVATION_TENSORS)
        out_features, in_features = linear.out_features, linear.in_features
        packing: Packing = "row_words" if is_packed else "bytes"
        if is_packed:
            bit_widths = [args.num_bits for args in self._int_args] or [4]
            shapes = [(out_features, in_features * bits // 32) for bits in bit_widths]
            qweight = linear.take("weight_packed", *shapes, dtypes=["I32"])
            is_int4 = qweight.shape[1] == in_features // 8
        else:
            qweight = linear.take("weight", (out_features, in_features), dtypes=["I8", E4M3])
            is_int4 = all(args.num_bits == 4 for args in self._int_args)
        grid = ScaleGrid(linear, "weight_scale", [args.block_shape for args in self._weight_args])
        g_idx = None
        if linear.has("weight_g_idx"):
            g_idx = linear.take("weight_g_idx", (in_features,), dtypes=["I32", "I64"])
        if qweight.dtype == E4M3:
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
            linear,
            quant_spec,
            packing,
            qweight,
            grid.read_scales,
            read_zeros,
            g_idx,
            grid.block_rows,
        )

    def _args_targeting(self, aliases: Sequence[str]) -> list[_QuantArgs]:
        return [args for targets, args in self._args_by_targets if targets.matches(aliases)]

    def _take_zeros(
        self, linear: StoredLinear, grid: ScaleGrid, bits: int
    ) -> Callable[[], Tensor] | None:
        """Take the zero points, packed or not, and return the function that reads them."""
        name = "weight_zero_point"
        if not linear.has(name) and any(args.symmetric for args in self._weight_args):
            return None
        if linear.dtype_of(name) != "I32":
            unpacked = linear.take(name, grid.stored.shape, dtypes=["I8", E4M3])
            return lambda: grid.expand_rows(read_tensor(unpacked).float())
        num_rows, num_groups = grid.shape
        packed = linear.take(name, (ceil_div(num_rows * bits, 32), num_groups), dtypes=["I32"])
        return lambda: grid.expand_rows(unpack_words(read_tensor(packed).T, bits).T[:num_rows])
