"""Checkpoints that came quantized. A variant that no reader knows is refused by name."""

from collections.abc import Callable
from pathlib import Path

from stoker.checkpoint.description import Json
from stoker.checkpoint.files import read_object
from stoker.ops.interface.quantized import INPUT_MULTIPLE, Coding
from stoker.weights.blueprint import Blueprint
from stoker.weights.quantized.ascend import Ascend
from stoker.weights.quantized.compressed import CompressedTensors, Fp8
from stoker.weights.quantized.gptq import Awq, Gptq
from stoker.weights.quantized.module import Scheme, refuse

_SCHEMES: dict[str, Callable[[Json], Scheme]] = {
    kind.name: kind for kind in (Awq, CompressedTensors, Fp8, Gptq)
}


def read_scheme(folder: Path, description: Json) -> Scheme | None:
    if own := sorted(folder.glob("quant_model_description*.json")):
        return Ascend(read_object(own[0]))
    settings = description.get("quantization_config") or description.get("compression_config")
    if not settings and (older := read_object(folder / "quantize_config.json", optional=True)):
        settings = {"quant_method": "gptq"} | older
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if (kind := _SCHEMES.get(str(method).lower().replace("_", "-"))) is None:
        refuse(str(method or "a method that config.json does not name")[:100])
    return kind({key: value for key, value in settings.items() if value is not None})


def guess_codings(scheme: Scheme, blueprint: Blueprint) -> dict[str, Coding]:
    """Quantizers leave embeddings, heads, routers and towers alone."""
    return {
        name: coding
        for weight in blueprint.matrices
        if not (weight.table or weight.precise)
        for name, (_, inputs) in weight.parts.items()
        if not inputs % INPUT_MULTIPLE and (coding := scheme.guess(name, inputs))
    }
