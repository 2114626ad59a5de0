"""Quantized checkpoints: detects the format, and refuses by name one that is not supported."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.checkpoint import filenames
from stoker.checkpoint.files import read_json_object
from stoker.checkpoint.hf_config import Json, get_shared_value
from stoker.ops.interface.quantization import IN_FEATURES_MULTIPLE, QuantSpec
from stoker.weights.quantization.ascend import AscendConfig
from stoker.weights.quantization.auto_round import parse_auto_round
from stoker.weights.quantization.base import QuantConfig, refuse_format
from stoker.weights.quantization.compressed_tensors import CompressedTensorsConfig
from stoker.weights.quantization.fp4 import parse_mxfp4
from stoker.weights.quantization.fp8 import Fp8Config
from stoker.weights.quantization.gptq_awq import AWQConfig, GPTQConfig
from stoker.weights.quantization.modelopt import parse_modelopt
from stoker.weights.spec import ModelSpec

# By the quant_method of a quantization_config.
_QUANT_METHODS: dict[str, Callable[[Json], QuantConfig | None]] = {
    "awq": AWQConfig,
    "compressed-tensors": CompressedTensorsConfig,
    "fp8": Fp8Config,
    "gptq": GPTQConfig,
    "auto-round": parse_auto_round,
    "intel/auto-round": parse_auto_round,
    "modelopt": parse_modelopt,
    "mxfp4": parse_mxfp4,
}


def read_quant_config(directory: Path, hf_config: Json) -> QuantConfig | None:
    """Detect how a checkpoint is quantized. None if its weights are floats."""
    if ascend_files := sorted(directory.glob(filenames.ASCEND_QUANTIZATION)):
        return AscendConfig(read_json_object(ascend_files[0]))
    settings = _find_settings(directory, hf_config)
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    parse_settings = _QUANT_METHODS.get(str(method).lower().replace("_", "-"))
    if parse_settings is None:
        refuse_format(str(method or "a method that config.json does not name")[:100])
    return parse_settings({key: value for key, value in settings.items() if value is not None})


def _find_settings(directory: Path, hf_config: Json) -> Any:
    """The quantization_config of config.json, or else the file that a quantizer wrote beside it."""
    settings = get_shared_value(hf_config, "quantization_config")
    settings = settings or get_shared_value(hf_config, "compression_config")
    if settings and not _is_modelopt(settings):
        return settings
    # ModelOpt writes one file or both, and config.json may lack the format of each layer.
    modelopt: Json = {}
    for each in (read_json_object(directory / "hf_quant_config.json", optional=True), settings):
        nested = each.get("quantization") if each else None
        modelopt |= nested if isinstance(nested, dict) else each or {}
    if modelopt:
        return modelopt | {"quant_method": "modelopt"}
    if settings := read_json_object(directory / "quantize_config.json", optional=True):
        return {"quant_method": "gptq"} | settings
    return None


def _is_modelopt(settings: Any) -> bool:
    if not isinstance(settings, dict):
        return False
    method = str(settings.get("quant_method") or "").lower()
    if method:
        return method.startswith("modelopt")
    return "quant_algo" in settings or "quantization" in settings


def estimate_quant_specs(quant_config: QuantConfig, spec: ModelSpec) -> dict[str, QuantSpec]:
    """Estimate how each matrix is quantized from the config alone, before the weights are there.

    Quantizers leave embeddings, LM heads, routers and vision towers in floats unless they name
    them, and list any other modules that they skip.
    """
    quant_specs = {}
    for weight in spec.matrices:
        is_usually_float = weight.is_embedding or weight.skip_quantization
        for name, (_, in_features) in weight.parts.items():
            aliases = [each.removesuffix(".weight") for each in spec.weight_map.stored_names(name)]
            if is_usually_float and not quant_config.is_listed(aliases):
                continue
            if in_features % IN_FEATURES_MULTIPLE or not quant_config.is_quantized(aliases):
                continue
            if quant_spec := quant_config.estimate_spec(aliases, in_features):
                quant_specs[name] = quant_spec
    return quant_specs
