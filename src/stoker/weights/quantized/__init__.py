"""Checkpoints that came quantized. A variant that no reader knows is refused by name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from stoker.checkpoint import names
from stoker.checkpoint.description import Json, shared_value
from stoker.checkpoint.files import read_object
from stoker.ops.interface.quantized import INPUT_MULTIPLE, Coding
from stoker.weights.blueprint import Blueprint
from stoker.weights.quantized.ascend import Ascend
from stoker.weights.quantized.compressed import CompressedTensors, Fp8
from stoker.weights.quantized.gptq import Awq, Gptq
from stoker.weights.quantized.module import Scheme, refuse
from stoker.weights.quantized.producers import auto_round, model_opt

_SCHEMES: dict[str, Callable[[Json], Scheme | None]] = {
    **{kind.name: kind for kind in (Awq, CompressedTensors, Fp8, Gptq)},
    "auto-round": auto_round,
    "intel/auto-round": auto_round,
    "modelopt": model_opt,
}


def read_scheme(folder: Path, description: Json) -> Scheme | None:
    if own := sorted(folder.glob(names.ASCEND_QUANTIZATION)):
        return Ascend(read_object(own[0]))
    settings = _settings(folder, description)
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if (kind := _SCHEMES.get(str(method).lower().replace("_", "-"))) is None:
        refuse(str(method or "a method that config.json does not name")[:100])
    return kind({key: value for key, value in settings.items() if value is not None})


def _settings(folder: Path, description: Json) -> Any:
    """From config.json, or else from the file that the quantizer wrote beside it."""
    settings = shared_value(description, "quantization_config")
    settings = settings or shared_value(description, "compression_config")
    if isinstance(settings, dict) and "quant_algo" in settings:  # ModelOpt may not name itself.
        return {"quant_method": "modelopt"} | settings
    if settings:
        return settings
    if own := read_object(folder / "hf_quant_config.json", optional=True):
        return {"quant_method": "modelopt"} | own
    if own := read_object(folder / "quantize_config.json", optional=True):
        return {"quant_method": "gptq"} | own
    return None


def guess_codings(scheme: Scheme, blueprint: Blueprint) -> dict[str, Coding]:
    """Quantizers leave embeddings, heads, routers and towers alone, and list what else they do."""
    return {
        name: coding
        for weight in blueprint.matrices
        if not (weight.table or weight.precise)
        for name, (_, inputs) in weight.parts.items()
        if not inputs % INPUT_MULTIPLE
        and scheme.quantizes(_spellings(name, blueprint))
        and (coding := scheme.guess(name, inputs))
    }


def _spellings(name: str, blueprint: Blueprint) -> list[str]:
    """The names that a checkpoint may have for a weight's module."""
    return [each.removesuffix(".weight") for each in blueprint.weight_map.stored_names(name)]
