"""Reads a quantized checkpoint as floats, for transformers.

transformers needs another package for most formats, and their kernels round in ways of their own.
So Stoker's readers unpack the matrices in plain torch, and transformers gets them under their
stored names, which it maps to its modules itself.
"""

from collections import defaultdict
from pathlib import Path

from torch import Tensor

from stoker.checkpoint.tensors import StoredTensor, read_headers
from stoker.ops.reference.quantization import dequantize
from stoker.weights.quantization.base import QuantConfig, StoredLinear
from stoker.weights.reading import read_tensor


def read_dequantized(directory: Path, quant_config: QuantConfig) -> dict[str, Tensor]:
    """Return the checkpoint's float tensors, and its quantized matrices in float32."""
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for name, tensor in read_headers(directory).items():
        prefix, dot, last = name.rpartition(".")
        modules[prefix + dot][last] = tensor
    state_dict = {}
    for prefix, tensors in modules.items():
        shape = quant_config.infer_shape(prefix, tensors)
        # The reader takes the tensors that it uses out of `tensors`.
        if shape and (linear := quant_config.take_quantized(StoredLinear(prefix, *shape, tensors))):
            state_dict[f"{prefix}weight"] = dequantize(linear.read())
        state_dict |= {prefix + name: read_tensor(tensor) for name, tensor in tensors.items()}
    return state_dict
