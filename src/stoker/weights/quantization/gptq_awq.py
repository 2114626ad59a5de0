"""The GPTQ and AWQ formats, which differ in how they pack values and store zero points."""

import re
from collections.abc import Sequence

import torch
from msgspec import Struct
from torch import Tensor

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.checkpoint.tensors import FLOAT_DTYPES, StoredTensor
from stoker.intmath import ceil_div
from stoker.ops.interface.quantization import QuantSpec
from stoker.ops.reference.quantization import unpack_words
from stoker.weights.quantization.base import (
    QuantConfig,
    QuantizedLinear,
    StoredLinear,
    matrix_shape,
    refuse_format,
    resolve_group_size,
)
from stoker.weights.reading import read_tensor


class _GPTQSettings(Struct):
    """The quantization_config of a GPTQ checkpoint, or its quantize_config.json."""

    bits: int = 4
    group_size: int = -1
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    is_marlin_format: bool = False
    dynamic: Json = {}
    modules_in_block_to_quantize: list[list[str] | str] = []
    modules_to_not_convert: list[str] = []
    rotation: str | None = None
    adapter: Json | None = None


class _AWQSettings(Struct):
    """The quantization_config of an AWQ checkpoint."""

    bits: int = 4
    group_size: int = 128
    version: str = "gemm"
    modules_to_not_convert: list[str] = []


class GPTQConfig(QuantConfig):
    """GPTQ's int4 and int8 weights, in the v1 or v2 format, with or without act_order."""

    name = "gptq"

    def __init__(self, settings: Json) -> None:
        self._settings = parsed = parse_config(settings, _GPTQSettings)
        stored_format = parsed.checkpoint_format or parsed.format
        if parsed.is_marlin_format:
            stored_format = "marlin"
        if stored_format not in (None, "gptq", "gptq_v2"):
            refuse_format(f"GPTQ's format {stored_format}")
        if parsed.bits not in (4, 8):
            refuse_format(f"GPTQ in {parsed.bits} bits")
        # A dynamic rule that begins with "-:" skips modules. Any other changes their settings.
        if any(changes for rule, changes in parsed.dynamic.items() if not rule.startswith("-:")):
            refuse_format("GPTQ's settings for each module (dynamic)")
        if parsed.rotation or parsed.adapter:
            refuse_format(f"GPTQ's {'rotation' if parsed.rotation else 'adapter'}")
        self._zero_offset = 0 if stored_format == "gptq_v2" else 1  # v1 stores each zero minus 1.
        included = []
        for entry in parsed.modules_in_block_to_quantize:
            included += [entry] if isinstance(entry, str) else entry
        skipped = [f"re:{rule[2:]}" for rule in parsed.dynamic if rule.startswith("-:")]
        self.select_modules(include=included, exclude=skipped + parsed.modules_to_not_convert)

    def estimate_spec(self, aliases: Sequence[str], in_features: int) -> QuantSpec:
        settings = self._settings
        group_size = resolve_group_size(settings.group_size, in_features)
        return QuantSpec(
            "int4" if settings.bits == 4 else "int8",
            group_size,
            "float16",
            has_zeros=not settings.sym,
            act_order=settings.desc_act and group_size < in_features,
        )

    def infer_shape(self, prefix: str, tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
        shape = matrix_shape(tensors.get("qweight"))
        return (shape[1], shape[0] * 32 // self._settings.bits) if shape else None

    def take_quantized(self, linear: StoredLinear) -> QuantizedLinear | None:
        if not linear.has("qweight"):
            return None
        estimate = self.estimate_spec((), linear.in_features)
        quant_spec, scales, qzeros = _take_scales_and_zeros(linear, estimate)
        shape = linear.in_features * quant_spec.bits // 32, linear.out_features
        qweight = linear.take("qweight", shape, dtypes=["I32"])
        g_idx = None
        if quant_spec.act_order or linear.has("g_idx"):
            g_idx = linear.take("g_idx", (linear.in_features,), dtypes=["I32", "I64"])

        def read_zeros() -> Tensor:
            midpoint = 1 << (quant_spec.bits - 1)
            unsigned = unpack_words(read_tensor(qzeros), quant_spec.bits).int() + midpoint
            # Quantizers store a symmetric zero point in the v1 or the v2 way, whichever they name.
            if self._settings.sym and (
                (unsigned == midpoint).all() or (unsigned == midpoint - 1).all()
            ):
                return torch.zeros_like(unsigned).T
            return ((unsigned + self._zero_offset) % (2 * midpoint) - midpoint).T

        return QuantizedLinear(
            linear,
            quant_spec,
            "column_words",
            qweight,
            read_scales=lambda: read_tensor(scales).T,
            read_zeros=read_zeros,
            g_idx=g_idx,
        )


class AWQConfig(QuantConfig):
    """AWQ's int4 weights with zero points, in the GEMM layout."""

    name = "awq"

    def __init__(self, settings: Json) -> None:
        self._settings = parsed = parse_config(settings, _AWQSettings)
        if parsed.version.lower() != "gemm" or parsed.bits != 4:
            refuse_format(f"AWQ's {parsed.version} layout in {parsed.bits} bits")
        # AutoAWQ looks for each entry anywhere in a module's name.
        substrings = [f"re:.*{re.escape(entry)}" for entry in parsed.modules_to_not_convert]
        self.select_modules(exclude=substrings + parsed.modules_to_not_convert)

    def estimate_spec(self, aliases: Sequence[str], in_features: int) -> QuantSpec:
        group_size = resolve_group_size(self._settings.group_size, in_features)
        return QuantSpec("int4", group_size, "float16", has_zeros=True)

    def infer_shape(self, prefix: str, tensors: dict[str, StoredTensor]) -> tuple[int, int] | None:
        shape = matrix_shape(tensors.get("qweight"))
        return (shape[1] * 8, shape[0]) if shape else None

    def take_quantized(self, linear: StoredLinear) -> QuantizedLinear | None:
        if not linear.has("qweight"):
            return None
        estimate = self.estimate_spec((), linear.in_features)
        quant_spec, scales, qzeros = _take_scales_and_zeros(linear, estimate)
        return QuantizedLinear(
            linear,
            quant_spec,
            "interleaved_words",
            linear.take("qweight", (linear.in_features, linear.out_features // 8), dtypes=["I32"]),
            read_scales=lambda: read_tensor(scales).T,
            read_zeros=lambda: unpack_words(read_tensor(qzeros), 4, interleaved=True).T,
        )


def _take_scales_and_zeros(
    linear: StoredLinear, quant_spec: QuantSpec
) -> tuple[QuantSpec, StoredTensor, StoredTensor]:
    """Take `scales` and `qzeros`, and return them after the spec with the scales' real dtype."""
    num_groups = ceil_div(linear.in_features, quant_spec.group_size)
    num_words, leftover_bits = divmod(linear.out_features * quant_spec.bits, 32)
    if leftover_bits:
        refuse_format(f"{linear.out_features} outputs of {linear.prefix}qweight")
    scales = linear.take("scales", (num_groups, linear.out_features))
    qzeros = linear.take("qzeros", (num_groups, num_words), dtypes=["I32"])
    return quant_spec._replace(scale_dtype=FLOAT_DTYPES[scales.dtype]), scales, qzeros
