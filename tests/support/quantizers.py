"""Quantized twins of a tiny checkpoint, each beside the floats that it stands for."""

import json
import re
import shutil
from functools import partial

import torch
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import save_file

from tests.support.tiny import read_weights, write_json, write_weights

FP8 = torch.float8_e4m3fn
# Leaving out k_proj and some experts makes joined matrices, and stacks, of mixed formats.
QUANTIZED = r"(?!.*(vision|visual|k_proj|experts\.1\.up)).*(proj|proj_\w\w\w+|wq_b)\.weight"


def rounded(weight, bits, block, *, zeros=False, order=None, dtype=torch.float16):
    """Signed levels, a grid of scales and one of zeros, and the floats. 0 bits means FP8."""
    (n, k), (height, width) = weight.shape, block
    rows = torch.arange(n) // (height or n)
    columns = (torch.arange(k) if order is None else order) // (width or k)
    cells, shape = rows[:, None] * (columns.max() + 1) + columns, (rows.max() + 1, -1)
    peaks = torch.zeros(int(cells.max()) + 1)
    peaks = peaks.scatter_reduce(0, cells.flatten(), weight.abs().flatten(), "amax")
    top = 2 ** (bits - 1) - 1 if bits else 440
    scales = (peaks / top).to(dtype)
    shifts = (torch.arange(len(peaks)) % 5 - 2) * zeros
    levels = weight / scales.float()[cells] + shifts[cells]
    levels = levels.round().clamp(-top - 1, top).to(torch.int8) if bits else levels.to(FP8)
    floats = (levels.float() - shifts[cells]) * scales.float()[cells]
    return levels, scales.view(shape), shifts.view(shape).to(torch.int8), floats


def shuffled(inputs):
    return torch.randperm(inputs, generator=torch.Generator().manual_seed(0))


def gptq(weight, bits=4, group=32, sym=True, desc_act=False, shift=1):
    order = shuffled(weight.shape[1]) if desc_act else torch.arange(weight.shape[1])
    levels, scales, zeros, floats = rounded(weight, bits, (1, group), zeros=not sym, order=order)
    return floats, {
        "qweight": pack_to_int32(levels, bits).T,
        "qzeros": pack_to_int32(zeros.T - shift, bits),
        "scales": scales.T,
        "g_idx": (order // (group or len(order))).int(),
    }


def awq(weight):
    def interleaved(levels):
        return pack_to_int32(levels.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)

    levels, scales, zeros, floats = rounded(weight, 4, (1, 64), zeros=True)
    tensors = {"qweight": interleaved(levels), "qzeros": interleaved(zeros), "scales": scales.T}
    return floats, tensors


def packed(weight, bits=4, zeros=False, reordered=False):
    order = shuffled(weight.shape[1]) if reordered else None
    levels, scales, shifts, floats = rounded(
        weight, bits, (1, 32), zeros=zeros, order=order, dtype=torch.bfloat16
    )
    tensors = {"weight_packed": pack_to_int32(levels, bits), "weight_scale": scales}
    tensors |= {"weight_zero_point": pack_to_int32(shifts, bits, packed_dim=0)} if zeros else {}
    tensors |= {"weight_g_idx": (order // 32).int()} if reordered else {}
    return floats, tensors | {"weight_shape": torch.tensor(weight.shape)}


def plain(weight, bits, block, name="weight_scale", zeros=False):
    levels, scales, shifts, floats = rounded(weight, bits, block, zeros=zeros, dtype=torch.float32)
    tensors = {"weight": levels, name: scales.squeeze() if scales.numel() == 1 else scales}
    tensors |= {"weight_zero_point": shifts} if zeros else {}
    return floats, tensors | {"input_scale": torch.ones(1)}


def ascend(weight, kind):
    bits = 4 if kind == "W4A8_DYNAMIC" else 8
    levels, scales, zeros, floats = rounded(weight, bits, (1, 0), dtype=torch.float32)
    if kind == "W8A8":
        products = (scales[:, 0] / 4).view(torch.int32).long()
        tensors = {"input_scale": torch.tensor([0.25]), "input_offset": torch.tensor([3.0])}
        tensors |= {"deq_scale": products, "quant_bias": -3 * levels.sum(1).int()}
        return floats, tensors | {"weight": levels}
    tensors = {"weight": levels, "weight_scale": scales, "weight_offset": zeros.float()}
    if bits == 4:
        tensors["weight"] = (levels[::2] & 15) | (levels[1::2] << 4)
        tensors["scale_bias"] = 8 * floats.sum(1, keepdim=True)
    return floats, tensors


def compressed(layout, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": group}}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
PACKED = partial(compressed, "pack-quantized", group_size=32)
INT8 = {"num_bits": 8, "type": "int"}
# How a weight is written, and the quantization_config or else msModelSlim's type.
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
        partial(plain, bits=0, block=(128, 128), name="weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "fp8-tensor": (partial(plain, bits=0, block=(0, 0)), {"quant_method": "fp8"}),
    "w4a16": (packed, PACKED(num_bits=4)),
    "w4a16-reordered": (
        partial(packed, zeros=True, reordered=True),
        PACKED(num_bits=4, symmetric=False),
    ),
    "w8a16": (partial(packed, bits=8), PACKED(num_bits=8)),
    "float-channel": (
        partial(plain, bits=0, block=(1, 0)),
        compressed("float-quantized", type="float"),
    ),
    "w8a8": (partial(plain, bits=8, block=(1, 0)), compressed("int-quantized", INT8)),
    "w4a8": (
        partial(plain, bits=4, block=(1, 64), zeros=True),
        compressed("int-quantized", INT8, num_bits=4, group_size=64, symmetric=False),
    ),
    **{
        f"ascend-{kind}": (partial(ascend, kind=kind), kind)
        for kind in ("W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC")
    },
}


def write_twins(source, root, name, change=lambda tensors: None, only=QUANTIZED, **settings):
    """The quantized folder, and the dequantized one."""
    (write, config), tensors, floats, types = FORMATS[name], {}, {}, {}
    for key, weight in read_weights(source).items():
        if re.fullmatch(only, key):
            floats[key], own = write(weight.float())
            tensors |= {key.removesuffix("weight") + k: v.contiguous() for k, v in own.items()}
            types[key] = config
        else:
            tensors[key], floats[key], types[key] = weight, weight.float(), "FLOAT"
    change(tensors)
    quantized, twin = root / "quantized", root / "floats"
    for folder in (quantized, twin):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    write_weights(twin, floats)
    if isinstance(config, str):
        described = types | {"version": "1.0.0", "group_size": 0} | settings
        write_json(quantized / "quant_model_description.json", described)
        save_file(tensors, quantized / "quant_model_weights.safetensors")
    else:
        described = json.loads((source / "config.json").read_text())
        write_json(
            quantized / "config.json", described | {"quantization_config": config | settings}
        )
        write_weights(quantized, tensors)
    return quantized, twin
