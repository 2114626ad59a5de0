"""NVIDIA ModelOpt's settings, which name an FP8 or FP4 format for all modules or for each."""

from collections import defaultdict

from msgspec import Struct

from stoker.checkpoint.hf_config import Json, parse_config
from stoker.ops.interface.quantization import MXFP4, NVFP4
from stoker.weights.quantization.base import QuantConfig, refuse_format
from stoker.weights.quantization.fp4 import Fp4Config
from stoker.weights.quantization.fp8 import MXFP8_BLOCK_SHAPE, Fp8Config
from stoker.weights.quantization.mixed import MixedConfig

# The variants of a format differ only in how vLLM's kernels round the activations.
_FP4_SPECS = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
}
_FP8_BLOCK_SIZE = 128


class _Algorithm(Struct, frozen=True):
    """The format of one entry of quantized_layers."""

    quant_algo: str | None = None
    group_size: int | None = None


class _ModelOptSettings(Struct):
    """The settings that ModelOpt writes, in config.json or hf_quant_config.json."""

    quant_algo: str | None = None
    group_size: int | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Json | str | None = None
    quantized_layers: dict[str, _Algorithm] | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None


def parse_modelopt(settings: Json) -> QuantConfig | None:
    """Translate ModelOpt's settings to the config of their format.

    None if only the KV cache was calibrated, which leaves the weights in floats.
    """
    parsed = parse_config(settings, _ModelOptSettings, "config.json or hf_quant_config.json")
    if (parsed.kv_cache_quant_algo or parsed.kv_cache_scheme) and not parsed.quant_algo:
        return None
    if (parsed.quant_algo or "").upper() == "MIXED_PRECISION":
        quant_config = _parse_mixed_precision(parsed.quantized_layers or {})
    else:
        quant_config = _parse_algorithm(_Algorithm(parsed.quant_algo, parsed.group_size))
    quant_config.select_modules(exclude=parsed.exclude_modules or parsed.ignore or [])
    return quant_config


def _parse_mixed_precision(layers: dict[str, _Algorithm]) -> QuantConfig:
    if not layers:
        refuse_format("ModelOpt's MIXED_PRECISION without its quantized_layers")
    modules = defaultdict(list)
    for module, algorithm in layers.items():
        modules[algorithm].append(module)
    formats = [(_parse_algorithm(algorithm), names) for algorithm, names in modules.items()]
    # FP4's reader goes first, since it passes over any other layer and FP8's does not.
    formats.sort(key=lambda each: isinstance(each[0], Fp8Config))
    return MixedConfig("modelopt_mixed", formats)


def _parse_algorithm(algorithm: _Algorithm) -> QuantConfig:
    name = (algorithm.quant_algo or "").upper()
    if quant_spec := _FP4_SPECS.get(name):
        if algorithm.group_size not in (None, quant_spec.group_size):
            refuse_format(f"ModelOpt's {name} in groups of {algorithm.group_size}")
        return Fp4Config(quant_spec)
    if name in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Fp8Config({})
    if name in ("FP8_PB_WO", "FP8_BLOCK_SCALES"):
        return Fp8Config({"weight_block_size": [algorithm.group_size or _FP8_BLOCK_SIZE] * 2})
    if name != "MXFP8":
        refuse_format(f"ModelOpt's {name[:100] or 'settings that name no quant_algo'}")
    return Fp8Config({"weight_block_size": MXFP8_BLOCK_SHAPE})
