"""AutoRound's settings. Its weights are in the GPTQ, AWQ, FP8 or FP4 format."""

import re
from collections import defaultdict

from msgspec import Struct

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.ops.interface.quantization import MXFP4, NVFP4
from stoker.weights.quantization.base import QuantConfig, refuse_format
from stoker.weights.quantization.fp4 import Fp4Config
from stoker.weights.quantization.fp8 import MXFP8_BLOCK_SHAPE, Fp8Config
from stoker.weights.quantization.gptq_awq import AWQConfig, GPTQConfig
from stoker.weights.quantization.mixed import MixedConfig

# The packings of GPTQ's layout, which differ in whether they store each zero point minus 1.
_GPTQ_FORMATS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
}
_FLOAT_PACKINGS = re.compile(r"auto_round:(llm_compressor|fp8(_static)?|(mx|nv)_fp\w*)")
_FP4_SPECS = {"nv_fp": NVFP4, "nv_fp4": NVFP4, "mx_fp": MXFP4, "mx_fp4": MXFP4}


class _Scheme(Struct, frozen=True):
    """The settings that extra_config may change for a module."""

    bits: int = 4
    group_size: int | tuple[int, int] = 128
    sym: bool = True
    data_type: str = "int"


class _AutoRoundSettings(Struct):
    """The other keys of the quantization_config that AutoRound writes."""

    packing_format: str | None = None
    backend: str = ""
    block_name_to_quantize: str | list[str] = []
    extra_config: dict[str, Json] = {}
    rotation_config: Json | None = None


def parse_auto_round(settings: Json) -> QuantConfig:
    """Translate AutoRound's settings to the config of each format that they use."""
    parsed = parse_config(settings, _AutoRoundSettings)
    if parsed.rotation_config:
        refuse_format("AutoRound's rotations (rotation_config)")
    common = parse_config(settings, _Scheme)
    packing = parsed.packing_format or _infer_packing(parsed.backend, common)
    float_modules: list[str] = []
    modules: dict[_Scheme, list[str]] = defaultdict(list, {common: []})
    for module, changes in parsed.extra_config.items():
        changes = {key: value for key, value in changes.items() if value is not None}
        scheme = parse_config(settings | changes, _Scheme)
        (float_modules if scheme.bits >= 16 else modules[scheme]).append(module)
    # An asymmetric reader is right for a symmetric layer too, and so is tried first.
    schemes = sorted(modules, key=lambda scheme: (scheme.sym, scheme.bits))
    configs = {scheme: _parse_scheme(scheme, packing) for scheme in schemes}
    formats = [(configs[scheme], modules[scheme]) for scheme in schemes]
    quant_config = MixedConfig(configs[common].name, formats, default=configs[common])
    blocks = parsed.block_name_to_quantize
    if isinstance(blocks, str):
        blocks = re.split(r",\s*", blocks)
    quant_config.select_modules(include=blocks, exclude=float_modules)
    return quant_config


def _parse_scheme(scheme: _Scheme, packing: str) -> QuantConfig:
    quant_config = None
    if scheme.data_type.startswith("int"):
        quant_config = _parse_integers(scheme, packing)
    elif _FLOAT_PACKINGS.fullmatch(packing):
        quant_config = _parse_floats(scheme)
    if quant_config is None:
        data_type = scheme.data_type[:100]
        refuse_format(f"AutoRound's {data_type} in {scheme.bits} bits, packed as {packing[:100]}")
    return quant_config


def _parse_integers(scheme: _Scheme, packing: str) -> QuantConfig | None:
    settings = {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.sym}
    if packing in _GPTQ_FORMATS:
        return GPTQConfig(settings | {"checkpoint_format": _GPTQ_FORMATS[packing]})
    return AWQConfig(settings) if packing == "auto_round:auto_awq" else None


def _parse_floats(scheme: _Scheme) -> QuantConfig | None:
    data_type = scheme.data_type.removesuffix("_rceil")  # That is only how scales were rounded.
    quant_spec = _FP4_SPECS.get(data_type)
    if quant_spec and (scheme.bits, scheme.group_size) == (4, quant_spec.group_size):
        return Fp4Config(quant_spec)
    if scheme.bits == 8 and data_type in ("mx_fp", "mx_fp8", "mx_fp8e4m3"):
        return Fp8Config({"weight_block_size": MXFP8_BLOCK_SHAPE})
    if scheme.bits == 8 and data_type in ("fp", "fp8"):
        is_blockwise = isinstance(scheme.group_size, tuple)
        return Fp8Config({"weight_block_size": scheme.group_size} if is_blockwise else {})
    return None


def _infer_packing(backend: str, scheme: _Scheme) -> str:
    """Infer the packing of an older checkpoint, which has no packing_format.

    Asymmetric GPTQ packing is refused: its zero points were stored in two ways, and the settings do
    not say in which.
    """
    if "awq" in backend:
        return "auto_round:auto_awq"
    if not scheme.sym:
        refuse_format("AutoRound's zero points without a packing_format")
    return "auto_round:auto_gptq"
