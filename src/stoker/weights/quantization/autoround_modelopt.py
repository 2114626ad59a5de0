"""The AutoRound and ModelOpt quantizers, whose weights are in the GPTQ, AWQ or FP8 format."""

import re

from msgspec import Struct

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.weights.quantization.base import QuantConfig, refuse_format
from stoker.weights.quantization.compressed_tensors import Fp8Config
from stoker.weights.quantization.gptq_awq import AWQConfig, GPTQConfig

_PACKING_FORMATS: dict[str, type[AWQConfig | GPTQConfig]] = {
    "auto_round:auto_gptq": GPTQConfig,
    "auto_round:auto_awq": AWQConfig,
}
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")


class _AutoRoundSettings(Struct):
    """The quantization_config that AutoRound writes."""

    bits: int = 4
    group_size: int | list[int] = 128
    sym: bool = True
    data_type: str = "int"
    packing_format: str | None = None
    backend: str = ""
    block_name_to_quantize: str | list[str] = []
    extra_config: dict[str, Json] = {}


class _ModelOptSettings(Struct):
    """The settings that ModelOpt writes, in config.json or hf_quant_config.json."""

    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None


def parse_auto_round(settings: Json) -> QuantConfig:
    """Translate AutoRound's settings to a GPTQ or AWQ config."""
    parsed = parse_config(settings, _AutoRoundSettings)
    if not parsed.data_type.startswith("int"):
        refuse_format(f"AutoRound's {parsed.data_type[:100]}")
    packing = parsed.packing_format or _infer_packing(parsed)
    if packing not in _PACKING_FORMATS:
        refuse_format(f"AutoRound's packing {packing[:100]}")
    common = {"bits": parsed.bits, "group_size": parsed.group_size, "sym": parsed.sym}
    float_modules = []
    for module, module_settings in parsed.extra_config.items():
        if module_settings.get("bits") in (16, 32):
            float_modules.append(module)
        elif any(module_settings.get(key, value) != value for key, value in common.items()):
            refuse_format(f"AutoRound's per-module settings ({module[:100]})")
    blocks = parsed.block_name_to_quantize
    if isinstance(blocks, str):
        blocks = re.split(r",\s*", blocks)
    quant_config = _PACKING_FORMATS[packing](common)
    quant_config.select_modules(include=blocks, exclude=float_modules)
    return quant_config


def _infer_packing(parsed: _AutoRoundSettings) -> str:
    """Infer the packing of an older checkpoint, which has no packing_format.

    Asymmetric GPTQ packing is refused: its zero points were stored in two ways, and the settings do
    not say in which.
    """
    if "awq" in parsed.backend:
        return "auto_round:auto_awq"
    return "auto_round:auto_gptq" if parsed.sym else "without a packing_format"


def parse_modelopt(settings: Json) -> QuantConfig | None:
    """Translate ModelOpt's settings to an FP8 config.

    None if only the KV cache was calibrated, which leaves the weights in floats.
    """
    parsed = parse_config(settings.get("quantization", settings), _ModelOptSettings)
    if parsed.kv_cache_quant_algo and not parsed.quant_algo:
        return None
    if (parsed.quant_algo or "").upper() not in _MODELOPT_FP8:
        refuse_format(
            f"ModelOpt's {(parsed.quant_algo or 'settings that name no quant_algo')[:100]}"
        )
    return Fp8Config({"ignored_layers": parsed.exclude_modules or parsed.ignore or []})
