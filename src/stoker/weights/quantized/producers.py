"""AutoRound and ModelOpt, which store weights in the other formats under settings of their own."""

import re

from msgspec import Struct

from stoker.checkpoint.description import Json, parse
from stoker.weights.quantized.compressed import Fp8
from stoker.weights.quantized.gptq import Awq, Gptq
from stoker.weights.quantized.module import Scheme, refuse

_PACKINGS: dict[str, type[Awq | Gptq]] = {"auto_round:auto_gptq": Gptq, "auto_round:auto_awq": Awq}
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")


class _AutoRound(Struct):
    bits: int = 4
    group_size: int | list[int] = 128
    sym: bool = True
    data_type: str = "int"
    packing_format: str | None = None
    backend: str = ""
    block_name_to_quantize: str | list[str] = []
    extra_config: dict[str, Json] = {}


class _ModelOpt(Struct):
    quant_algo: str | None = None
    kv_cache_quant_algo: str | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None


def auto_round(settings: Json) -> Scheme:
    given = parse(settings, _AutoRound)
    if not given.data_type.startswith("int"):
        refuse(f"AutoRound's {given.data_type[:100]}")
    packing = given.packing_format or _older_packing(given)
    if packing not in _PACKINGS:
        refuse(f"AutoRound's packing {packing[:100]}")
    common = {"bits": given.bits, "group_size": given.group_size, "sym": given.sym}
    floats = []
    for module, own in given.extra_config.items():
        if own.get("bits") in (16, 32):
            floats.append(module)
        elif any(own.get(key, value) != value for key, value in common.items()):
            refuse(f"AutoRound's settings of their own for some modules ({module[:100]})")
    blocks = given.block_name_to_quantize
    scheme = _PACKINGS[packing](common)
    scheme.select(only=re.split(r",\s*", blocks) if isinstance(blocks, str) else blocks, but=floats)
    return scheme


def _older_packing(given: _AutoRound) -> str:
    """Asymmetric GPTQ packing stored its zero points in two ways, and does not say in which."""
    if "awq" in given.backend:
        return "auto_round:auto_awq"
    return "auto_round:auto_gptq" if given.sym else "without a packing_format"


def model_opt(settings: Json) -> Scheme | None:
    """None if only the KV cache was calibrated, which leaves the weights in floats."""
    given = parse(settings.get("quantization", settings), _ModelOpt)
    if given.kv_cache_quant_algo and not given.quant_algo:
        return None
    if (given.quant_algo or "").upper() not in _MODELOPT_FP8:
        refuse(f"ModelOpt's {(given.quant_algo or 'settings that name no quant_algo')[:100]}")
    return Fp8({"ignored_layers": given.exclude_modules or given.ignore or []})
