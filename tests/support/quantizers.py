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
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# Leaving out k_proj and some experts gives merged and stacked matrices of mixed formats.
QUANTIZED = r"(?!.*(vision|visual|k_proj|experts\.1\.up)).*(proj|proj_\w\w\w+|wq_b)\.weight"
STACKS = r".*\.experts\.(gate_up|down)_proj"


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


def fp4(weight, layout):
    """Round to E2M1. `layout` is "modelopt" or "compressed" for NVFP4, or else "mxfp4"."""
    group = 32 if layout == "mxfp4" else 16
    blocks = torch.nn.functional.pad(weight, (0, -weight.shape[1] % group))
    blocks = blocks.unflatten(1, (-1, group))
    peaks = blocks.abs().amax(2)
    if layout == "mxfp4":
        exponents = peaks.log2().floor() - 2
        steps = exponents.exp2()
        tensors = {"weight_scale": (exponents + 127).byte()}
    else:
        global_scale = peaks.max() / (6 * 448)
        tensors = {"weight_scale": (peaks / 6 / global_scale).to(FP8)}
        # In float64 the product of all three factors is exact, whatever their order.
        steps = tensors["weight_scale"].double() * global_scale.double()
    sizes = torch.bucketize(blocks.abs() / steps[..., None], (E2M1[1:] + E2M1[:-1]) / 2)
    floats = (E2M1[sizes] * blocks.sign() * steps[..., None]).flatten(1)[:, : weight.shape[1]]
    codes = (sizes + 8 * (blocks < 0)).byte().flatten(1)[:, : weight.shape[1]]
    tensors["weight" if layout == "modelopt" else "weight_packed"] = (
        codes[:, 0::2] | codes[:, 1::2] << 4
    )
    if layout == "modelopt":
        tensors |= {"weight_scale_2": global_scale, "input_scale": torch.tensor(0.5)}
    if layout == "compressed":
        tensors["weight_global_scale"] = 1 / global_scale[None]
        tensors["input_global_scale"] = torch.tensor([2.0])
    return floats.float().contiguous(), tensors


def fp8_with_exponents(weight, block, name, dtype):
    """FP8 whose scales are powers of two."""
    qweight, scales, _, _ = quantize(weight, 0, block, dtype=torch.float32)
    scales = scales.log2().round().exp2()
    expanded = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    floats = qweight.float() * expanded[: len(weight), : weight.shape[1]]
    return floats, {"weight": qweight, name: scales.to(torch.float8_e8m0fnu).view(dtype)}


def modelopt_blocks(weight):
    floats, tensors = unpacked(weight, 0, (64, 64))
    return floats, tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}


def static_fp8(weight):
    qweight, scale, _, floats = quantize(weight, 0, (0, 0), dtype=torch.bfloat16)
    scales = {"weight_scale_inv": scale.squeeze(), "activation_scale": torch.tensor(2.0).bfloat16()}
    return floats, scales | {"weight": qweight}


def stacked(experts, layout):
    """Quantize experts that are stacked as [expert, in, out], as gpt-oss or ModelOpt store them.

    The tensors are given by what follows the stack's name in theirs.
    """
    matrices = experts.mT.flatten(0, 1)  # All experts share any scale that is per tensor.
    if layout.startswith("fp8"):
        floats, tensors = unpacked(matrices, 0, (1, 0) if layout == "fp8-channel" else (0, 0))
    else:
        floats, tensors = fp4(matrices, layout)
    tensors = {
        k: v.unflatten(0, (len(experts), -1)) if v.ndim > 1 else v for k, v in tensors.items()
    }
    if layout == "mxfp4":
        blocks = tensors["weight_packed"].unflatten(2, (-1, 16))
        tensors = {"_blocks": blocks, "_scales": tensors["weight_scale"]}
    else:
        tensors = {f"_{k}": v.mT if v.ndim > 1 else v for k, v in tensors.items()}
        tensors[""] = tensors.pop("_weight")
    return floats.unflatten(0, (len(experts), -1)).mT.contiguous(), tensors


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
FP4 = {"num_bits": 4, "type": "float"}
MODELOPT_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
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
    "nvfp4-modelopt": (partial(fp4, layout="modelopt"), MODELOPT_NVFP4),
    "mxfp4": (
        partial(fp4, layout="mxfp4"),
        compressed("mxfp4-pack-quantized", FP4, **FP4, group_size=32),
    ),
    **{
        f"ascend-{kind}": (partial(ascend, kind=kind), kind)
        for kind in ("W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC")
    },
}

AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
ATTENTION, MLP = r".*attn.*", r".*mlp.*"
# Other ways to store what the kernels already multiply. A mixed one has a writer for each pattern.
VARIANTS = {
    "nvfp4-compressed": (
        partial(fp4, layout="compressed"),
        compressed("nvfp4-pack-quantized", FP4, **FP4, group_size=16),
    ),
    "nvfp4-auto-round": (
        partial(fp4, layout="compressed"),
        AUTO_ROUND
        | {"packing_format": "auto_round:llm_compressor", "data_type": "nv_fp", "group_size": 16},
    ),
    "fp8-ue8m0": (
        partial(fp8_with_exponents, block=(64, 64), name="scale", dtype=torch.float8_e8m0fnu),
        {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [64, 64]},
    ),
    "fp8-static": (
        static_fp8,
        {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    ),
    "fp8-block-modelopt": (
        modelopt_blocks,
        {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 64},
    ),
    "mxfp8": (
        partial(fp8_with_exponents, block=(1, 32), name="weight_scale", dtype=torch.uint8),
        compressed("mxfp8-quantized", type="float", group_size=32),
    ),
    "mixed-modelopt": (
        {ATTENTION: FORMATS["fp8-tensor"][0], ".*": partial(fp4, layout="modelopt")},
        {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "quantized_layers": {
                "self_attn": {"quant_algo": "FP8"},
                "mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
                "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
            },
        },
    ),
    "mixed-compressed": (
        {
            ATTENTION: FORMATS["float-channel"][0],
            ".*down.*": packed,
            MLP: partial(fp4, layout="compressed"),
        },
        {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "config_groups": {
                "a": {"targets": [f"re:{ATTENTION}"], "weights": {"type": "float"}},
                "b": {"targets": ["down_proj"], "weights": {"num_bits": 4, "group_size": 32}},
                "c": {"targets": ["gate_proj", "up_proj"], "weights": FP4 | {"group_size": 16}},
            },
        },
    ),
    "mixed-auto-round": (
        {".*down.*": partial(gptq, bits=8, group=64, sym=False), ".*": gptq},
        AUTO_ROUND | {"extra_config": {".*down_proj": {"bits": 8, "group_size": 64, "sym": False}}},
    ),
    **{
        f"stacked-{layout}": (partial(stacked, layout=layout), config)
        for layout, config in {
            "mxfp4": {"quant_method": "mxfp4"},
            "modelopt": MODELOPT_NVFP4,
            "fp8": MODELOPT_NVFP4 | {"quant_algo": "FP8"},
            "fp8-channel": MODELOPT_NVFP4 | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
        }.items()
    },
}


def write_twins(source, root, name, change=lambda tensors: None, only=QUANTIZED, **settings):
    """Write `source` in the format `name`. Return the quantized directory and the dequantized one.

    `change` may edit the quantized tensors, and `settings` update the quantization config.
    """
    writers, config = (FORMATS | VARIANTS)[name]
    writers = writers if isinstance(writers, dict) else {".*": writers}
    tensors, floats, types = {}, {}, {}
    for key, weight in read_weights(source).items():
        if re.fullmatch(only, key):
            write = next(each for pattern, each in writers.items() if re.fullmatch(pattern, key))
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
