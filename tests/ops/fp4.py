"""Random FP4 weights, with values that are worked out from the formats' definitions."""

import torch

from stoker.intmath import ceil_div
from stoker.ops.interface.quantization import QuantizedTensor

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_fp4(spec, outputs, inputs, codes=None):
    """A quantized matrix and its floats. NVFP4's scales take every finite e4m3 value."""
    if codes is None:
        codes = torch.randint(16, (outputs, inputs))
    shape = outputs, ceil_div(inputs, spec.group_size)
    if spec.qtype == "nvfp4":
        scale_bytes = torch.randint(127, shape) + 128 * torch.randint(2, shape)
        scales = scale_bytes.byte().view(torch.float8_e4m3fn).float()
        global_scales = (torch.rand(outputs) + 0.5) / 4000
    else:
        scales, global_scales = 2.0 ** torch.randint(-12, -3, shape), None
    floats = E2M1[codes] * scales.repeat_interleave(spec.group_size, 1)[:, :inputs]
    if global_scales is not None:
        floats *= global_scales[:, None]
    pairs = (codes[:, ::2] + 16 * codes[:, 1::2]).byte()
    quantized = QuantizedTensor(
        spec, "column_pairs", inputs, pairs, scales, global_scales=global_scales
    )
    return quantized, floats
