"""Reads a quantized checkpoint as floats, for transformers.

transformers needs another package for most formats, and their kernels round in ways of their own.
So Stoker's readers unpack the matrices in plain torch, and transformers gets them under their
stored names, which it maps to its modules itself.
"""

from pathlib import Path

from torch import Tensor

from stoker.weights.headers import read_headers
from stoker.weights.quantization.base import QuantConfig
from stoker.weights.quantized_views import view_checkpoint


def read_dequantized(directory: Path, quant_config: QuantConfig) -> dict[str, Tensor]:
    """Return the checkpoint's float tensors, and its quantized matrices in float32."""
    views = view_checkpoint(read_headers(directory), quant_config)
    return {name: view.read().contiguous() for name, view in views.items()}
