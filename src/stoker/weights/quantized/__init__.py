"""Quantized checkpoints: detects the format, and refuses by name one that is not supported."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.checkpoint import filenames
from stoker.checkpoint.description import Json, shared_value
from stoker.checkpoint.files import read_object
from stoker.ops.interface.quantized import INPUT_MULTIPLE, Coding
from stoker.weights.blueprint import Blueprint
from stoker.weights.quantized.ascend import AscendConfig
from stoker.weights.quantized.autoround_modelopt import parse_auto_round, parse_modelopt
from stoker.weights.quantized.compressed_tensors import CompressedTensorsConfig, Fp8Config
from stoker.weights.quantized.gptq_awq import AWQConfig, GPTQConfig
from stoker.weights.quantized.module import Scheme, refuse_format

# By the quant_method of a quantization_config.
_QUANT_METHODS: dict[str, Callable[[Json], Scheme | None]] = {
    "awq": AWQConfig,
    "compressed-tensors": CompressedTensorsConfig,
    "fp8": Fp8Config,
    "gptq": GPTQConfig,
    "auto-round": parse_auto_round,
    "intel/auto-round": parse_auto_round,
    "modelopt": parse_modelopt,
}


def read_scheme(directory: Path, hf_config: Json) -> Scheme | None:
    """Detect how a checkpoint is quantized. None if its weights are floats."""
    if ascend_files := sorted(directory.glob(filenames.ASCEND_QUANTIZATION)):
        return AscendConfig(read_object(ascend_files[0]))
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
    settings = shared_value(hf_config, "quantization_config")
    settings = settings or shared_value(hf_config, "compression_config")
    if isinstance(settings, dict) and "quant_algo" in settings:  # ModelOpt may omit quant_method.
        return {"quant_method": "modelopt"} | settings
    if settings:
        return settings
    if settings := read_object(directory / "hf_quant_config.json", optional=True):
        return {"quant_method": "modelopt"} | settings
    if settings := read_object(directory / "quantize_config.json", optional=True):
        return {"quant_method": "gptq"} | settings
    return None


def guess_codings(quant_config: Scheme, spec: Blueprint) -> dict[str, Coding]:
    """Estimate how each matrix is quantized from the config alone, before the weights are there.

    Quantizers leave embeddings, LM heads, routers and vision towers in floats, and list any other
    modules that they skip.
    """
    quant_specs = {}
    for weight in spec.matrices:
        if weight.is_embedding or weight.skip_quantization:
            continue
        for name, (_, in_features) in weight.parts.items():
            aliases = [each.removesuffix(".weight") for each in spec.weight_map.stored_names(name)]
            if in_features % INPUT_MULTIPLE or not quant_config.is_quantized(aliases):
                continue
            if quant_spec := quant_config.estimate_spec(name, in_features):
                quant_specs[name] = quant_spec
    return quant_specs
