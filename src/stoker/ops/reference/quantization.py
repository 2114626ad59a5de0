"""Unpacking and dequantizing pre-quantized weights, and quantizing float ones while loading."""

import torch
from torch import Tensor

from stoker.intmath import round_up
from stoker.ops.interface.quantization import (
    E2M1_MAGNITUDES,
    QUANT_BLOCK,
    Packing,
    QuantizedTensor,
    QuantSpec,
)

_BYTE_SCALE_DTYPES = {"e4m3": torch.float8_e4m3fn, "e8m0": torch.float8_e8m0fnu}


def unpack_words(words: Tensor, bits: int, *, interleaved: bool = False) -> Tensor:
    """Unpack int32 words into signed int8 values, along the last dimension."""
    slots = torch.arange(32 // bits, dtype=torch.int32, device=words.device)
    if interleaved:
        slots = slots // 2 + slots % 2 * 4
    unsigned: Tensor = (words[..., None] >> (slots * bits)) & (2**bits - 1)
    return (unsigned.flatten(-2) - (1 << (bits - 1))).to(torch.int8)


def dequantize(quantized: QuantizedTensor) -> Tensor:
    """The float32 weights, as [outputs, inputs]."""
    groups = torch.arange(quantized.in_features) // quantized.spec.group_size
    if quantized.perm is not None:
        groups = groups[quantized.perm.argsort()]
    qweight = unpack_qweight(quantized.qweight, quantized.packing, quantized.spec.bits)
    if quantized.spec.is_fp4:
        magnitudes = torch.tensor(E2M1_MAGNITUDES)
        qweight = torch.cat([magnitudes, -magnitudes])[qweight.int()]
    qweight = qweight.float()
    if quantized.zeros is not None:
        qweight -= quantized.zeros[:, groups]
    weights = qweight * quantized.scales[:, groups]
    if quantized.global_scales is not None:
        weights *= quantized.global_scales[:, None]
    return weights


def decode_scales(stored: Tensor, spec: QuantSpec) -> Tensor:
    """The float32 values of FP4 scales, from their bytes."""
    return stored.view(_BYTE_SCALE_DTYPES[spec.scale_dtype]).float()


def encode_scales(scales: Tensor, spec: QuantSpec) -> Tensor:
    """The bytes of FP4 scales, from their values."""
    return scales.to(_BYTE_SCALE_DTYPES[spec.scale_dtype]).view(torch.uint8)


def unpack_qweight(stored: Tensor, packing: Packing, bits: int) -> Tensor:
    """Unpack a stored qweight to [outputs, inputs]."""
    match packing:
        case "bytes":
            return stored
        case "row_pairs":
            return torch.stack([stored << 4 >> 4, stored >> 4], 1).flatten(0, 1)
        case "column_pairs":
            return torch.stack([stored & 15, stored >> 4 & 15], -1).flatten(-2).view(torch.int8)
        case "row_words":
            return unpack_words(stored, bits)
        case "column_words":
            return unpack_words(stored.T, bits)
        case "interleaved_words":
            return unpack_words(stored, bits, interleaved=True).T


def online_quant_spec(weight_format: str, in_features: int) -> QuantSpec | None:
    """The quantization that --quantization applies to a float matrix of this format, if any."""
    if weight_format == "int4":
        return QuantSpec("int4", QUANT_BLOCK, "bfloat16", has_zeros=True)
    if weight_format == "int8":
        return QuantSpec("int8", round_up(in_features, QUANT_BLOCK))
    return None


def quantize(rows: Tensor, spec: QuantSpec) -> QuantizedTensor:
    """Quantize float rows to an `online_quant_spec`. A non-finite weight gives such a scale."""
    in_features = rows.shape[1]
    rows = rows.float()
    if spec.qtype == "int8":
        scales = rows.abs().amax(1, keepdim=True) / 127
        return QuantizedTensor(
            spec, "bytes", in_features, (rows / scales).nan_to_num().round().char(), scales
        )
    blocks = torch.nn.functional.pad(rows, (0, round_up(in_features, QUANT_BLOCK) - in_features))
    blocks = blocks.unflatten(1, (-1, QUANT_BLOCK))
    low = blocks.amin(2, keepdim=True).clamp(max=0)
    high = blocks.amax(2, keepdim=True).clamp(min=0)
    best: list[Tensor] = []
    for steps in (14.5, 15, 15.5, 16, 16.5):  # A finer step clips the ends, but may still be best.
        step = ((high - low) / steps).bfloat16().float()
        zero = (-0.5 - (high + low) / 2 / step).nan_to_num().round().clamp(-8, 7)
        qweight = ((blocks / step).nan_to_num().round() + zero).clamp(-8, 7)
        error = ((qweight - zero) * step - blocks).square().sum(2, keepdim=True)
        candidate = [error, qweight, step, zero]
        if best:
            is_better = error < best[0]
            best = [new.where(is_better, old) for new, old in zip(candidate, best, strict=True)]
        else:
            best = candidate
    qweight, step, zero = (each.flatten(1) for each in best[1:])
    return QuantizedTensor(
        spec, "bytes", in_features, qweight[:, :in_features].char(), step, zero.char()
    )
