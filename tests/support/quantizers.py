"""Quantizes a tiny checkpoint in each supported format, and writes a dequantized copy too."""

import json
import re
import shutil
from functools import partial

import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import save_file

from tests.support.tiny import read_weights, write_json, write_weights

FP8 = torch.float8_e4m3fn
# Leaving out k_proj and some experts gives merged and stacked matrices of mixed formats.
QUANTIZED = r"(?!.*(vision|visual|k_proj|experts\.1\.up)).*(proj|proj_\w\w\w+|wq_b)\.weight"


def quantize(weight, bits, block, *, zeros=False, perm=None, dtype=torch.float16):
    """Return the signed qweight, the grids of scales and zeros, and the dequantized weight.

    0 bits means FP8. A 0 in `block` means the whole dimension.
    """
    n, k = weight.shape
    height, width = block
    rows = torch.arange(n) // (height or n)
    columns = (torch.arange(k) if perm is None else perm) // (width or k)
    cells = rows[:, None] * (columns.max() + 1) + columns
    shape = (rows.max() + 1, -1)
    peaks = torch.zeros(int(cells.max()) + 1)
    peaks = peaks.scatter_reduce(0, cells.flatten(), weight.abs().flatten(), "amax")
    max_value = 2 ** (bits - 1) - 1 if bits else 440
    scales = (peaks / max_value).to(dtype)
    zero_points = torch.arange(len(peaks)) % 5 - 2 if zeros else torch.zeros(len(peaks)).long()
    qweight = weight / scales.float()[cells] + zero_points[cells]
    qweight = (
        qweight.round().clamp(-max_value - 1, max_value).to(torch.int8) if bits else qweight.to(FP8)
    )
    floats = (qweight.float() - zero_points[cells]) * scales.float()[cells]
    return qweight, scales.view(shape), zero_points.view(shape).to(torch.int8), floats


def random_perm(inputs):
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(0))


def gptq(weight, bits=4, group=32, sym=True, desc_act=False, shift=1):
    perm = random_perm(weight.shape[1]) if desc_act else torch.arange(weight.shape[1])
    qweight, scales, zeros, floats = quantize(weight, bits, (1, group), zeros=not sym, perm=perm)
    return floats, {
        "qweight": pack_to_int32(qweight, bits).T,
        "qzeros": pack_to_int32(zeros.T - shift, bits),
        "scales": scales.T,
        "g_idx": (perm // (group or len(perm))).int(),
    }


def awq(weight):
    def interleaved(qweight):
        return pack_to_int32(qweight.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)

    qweight, scales, zeros, floats = quantize(weight, 4, (1, 64), zeros=True)
    tensors = {"qweight": interleaved(qweight), "qzeros": interleaved(zeros), "scales": scales.T}
    return floats, tensors


def packed(weight, bits=4, zeros=False, act_order=False):
    perm = random_perm(weight.shape[1]) if act_order else None
    qweight, scales, zero_points, floats = quantize(
        weight, bits, (1, 32), zeros=zeros, perm=perm, dtype=torch.bfloat16
    )
    tensors = {"weight_packed": pack_to_int32(qweight, bits), "weight_scale": scales}
    tensors |= (
        {"weight_zero_point": pack_to_int32(zero_points, bits, packed_dim=0)} if zeros else {}
    )
    tensors |= {"weight_g_idx": (perm // 32).int()} if act_order else {}
    return floats, tensors | {"weight_shape": torch.tensor(weight.shape)}


def unpacked(weight, bits, block, name="weight_scale", zeros=False):
    qweight, scales, zero_points, floats = quantize(
        weight, bits, block, zeros=zeros, dtype=torch.float32
    )
    tensors = {"weight": qweight, name: scales.squeeze() if scales.numel() == 1 else scales}
    tensors |= {"weight_zero_point": zero_points} if zeros else {}
    return floats, tensors | {"input_scale": torch.ones(1)}


def ascend(weight, kind):
    bits = 4 if kind == "W4A8_DYNAMIC" else 8
    qweight, scales, zeros, floats = quantize(weight, bits, (1, 0), dtype=torch.float32)
    if kind == "W8A8":
        products = (scales[:, 0] / 4).view(torch.int32).long()
        tensors = {"input_scale": torch.tensor([0.25]), "input_offset": torch.tensor([3.0])}
        tensors |= {"deq_scale": products, "quant_bias": -3 * qweight.sum(1).int()}
        return floats, tensors | {"weight": qweight}
    tensors = {"weight": qweight, "weight_scale": scales, "weight_offset": zeros.float()}
    if bits == 4:
        tensors["weight"] = (qweight[::2] & 15) | (qweight[1::2] << 4)
        tensors["scale_bias"] = 8 * floats.sum(1, keepdim=True)
    return floats, tensors


def compressed(layout, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": group}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
PACKED = partial(compressed, "pack-quantized", group_size=32)
INT8 = {"num_bits": 8, "type": "int"}
# For each format: the function that writes a weight, and a quantization_config or msModelSlim type.
FORMATS = {
    "gptq": (gptq, GPTQ),
    "gptq-reordered": (
        partial(gptq, sym=False, desc_act=True),
        GPTQ | {"sym": False, "desc_act": True},
    ),
    "gptq-v2-int8": (
        partial(gptq, bits=8, group=0, sym=False, shift=0),
        GPTQ | {"bits": 8, "group_size": -1, "sym": False, "checkpoint_format": "gptq_v2"},
    ),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}),
    "fp8-block": (
        partial(unpacked, bits=0, block=(128, 128), name="weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "fp8-tensor": (partial(unpacked, bits=0, block=(0, 0)), {"quant_method": "fp8"}),
    "w4a16": (packed, PACKED(num_bits=4)),
    "w4a16-reordered": (
        partial(packed, zeros=True, act_order=True),
        PACKED(num_bits=4, symmetric=False),
    ),
    "w8a16": (partial(packed, bits=8), PACKED(num_bits=8)),
    "float-channel": (
        partial(unpacked, bits=0, block=(1, 0)),
        compressed("float-quantized", type="float"),
    ),
    "w8a8": (partial(unpacked, bits=8, block=(1, 0)), compressed("int-quantized", INT8)),
    "w4a8": (
        partial(unpacked, bits=4, block=(1, 64), zeros=True),
        compressed("int-quantized", INT8, num_bits=4, group_size=64, symmetric=False),
    ),
    **{
        f"ascend-{kind}": (partial(ascend, kind=kind), kind)
        for kind in ("W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC")
    },
}


def write_twins(source, root, name, change=lambda tensors: None, only=QUANTIZED, **settings):
    """Write `source` in the format `name`. Return the quantized directory and the dequantized one.

    `change` may edit the quantized tensors, and `settings` update the quantization config.
    """
    write, config = FORMATS[name]
    tensors, floats, types = {}, {}, {}
    for key, weight in read_weights(source).items():
        if re.fullmatch(only, key):
            floats[key], stored = write(weight.float())
            tensors |= {key.removesuffix("weight") + k: v.contiguous() for k, v in stored.items()}
            types[key] = config
        else:
            tensors[key] = weight
            floats[key] = weight.float()
            types[key] = "FLOAT"
    change(tensors)
    quantized, dequantized = root / "quantized", root / "floats"
    for directory in (quantized, dequantized):
        shutil.copytree(source, directory, ignore=shutil.ignore_patterns("*.safetensors*"))
    write_weights(dequantized, floats)
    if isinstance(config, str):
        written_config = types | {"version": "1.0.0", "group_size": 0} | settings
        write_json(quantized / "quant_model_description.json", written_config)
        save_file(tensors, quantized / "quant_model_weights.safetensors")
    else:
        written_config = json.loads((source / "config.json").read_text())
        write_json(
            quantized / "config.json", written_config | {"quantization_config": config | settings}
        )
        write_weights(quantized, tensors)
    return quantized, dequantized
