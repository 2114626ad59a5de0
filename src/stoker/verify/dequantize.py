"""Reads a quantized checkpoint as floats, for transformers.

transformers needs another package for most formats, and their kernels round in ways of their own.
So Stoker's readers unpack the matrices in plain torch, and transformers gets them under their
stored names, which it maps to its modules itself.
"""

from itertools import count, takewhile
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from stoker.weights.headers import read_headers
from stoker.weights.quantization.base import QuantConfig
from stoker.weights.quantized_views import view_checkpoint


def read_dequantized(directory: Path, quant_config: QuantConfig) -> dict[str, Tensor]:
    """Return the checkpoint's float tensors, and its quantized matrices in float32."""
    views = view_checkpoint(read_headers(directory), quant_config)
    return {name: view.read().contiguous() for name, view in views.items()}


def stack_experts(state_dict: dict[str, Tensor], model: PreTrainedModel) -> None:
    """Stack the experts that a quantizer stored one by one, if transformers has no rule for it."""
    patterns = [
        each for rule in get_model_conversion_mapping(model) for each in rule.source_patterns
    ]
    modules = (each for each in model.modules() if _has_stacked_experts(each))
    module = next(modules, None)
    if module is None or any("experts.*.gate_proj" in pattern for pattern in patterns):
        return
    for name in [name for name in state_dict if name.endswith("experts.0.gate_proj.weight")]:
        prefix = name.removesuffix("0.gate_proj.weight")
        gate, up, down = (_pop_stack(state_dict, prefix, each) for each in ("gate", "up", "down"))
        stacks = {"gate_up_proj": torch.cat([gate, up], 1), "down_proj": down}
        # One of the two may be square, but never both.
        is_transposed = all(v.mT.shape == getattr(module, k).shape for k, v in stacks.items())
        for key, stack in stacks.items():
            state_dict[prefix + key] = stack.mT.contiguous() if is_transposed else stack


def _has_stacked_experts(module: torch.nn.Module) -> bool:
    return isinstance(getattr(module, "gate_up_proj", None), Tensor)


def _pop_stack(state_dict: dict[str, Tensor], prefix: str, projection: str) -> Tensor:
    names = (f"{prefix}{index}.{projection}_proj.weight" for index in count())
    return torch.stack(
        [state_dict.pop(n).float() for n in takewhile(state_dict.__contains__, names)]
    )
