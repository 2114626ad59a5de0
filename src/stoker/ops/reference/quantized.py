"""The floats that a quantized matrix stands for, and the levels that floats round to."""

import torch
from torch import Tensor

from stoker.ops.interface.quantized import BLOCK, Coded, Coding, Packing


def unpack_words(words: Tensor, bits: int, *, interleaved: bool = False) -> Tensor:
    """Signed levels, along the last dimension."""
    places = torch.arange(32 // bits, dtype=torch.int32, device=words.device)
    if interleaved:
        places = places // 2 + places % 2 * 4
    unsigned: Tensor = (words[..., None] >> places * bits) & (2**bits - 1)
    return (unsigned.flatten(-2) - (1 << bits - 1)).to(torch.int8)


def dequantize(coded: Coded) -> Tensor:
    spans = torch.arange(coded.inputs) // coded.coding.span
    if coded.order is not None:
        spans = spans[coded.order.argsort()]
    levels = unpack_levels(coded.levels, coded.packing, coded.coding.bits).float()
    if coded.zeros is not None:
        levels -= coded.zeros[:, spans]
    return levels * coded.scales[:, spans]


def unpack_levels(stored: Tensor, packing: Packing, bits: int) -> Tensor:
    """As [outputs, inputs]."""
    match packing:
        case "bytes":
            return stored
        case "row_pairs":
            return torch.stack([stored << 4 >> 4, stored >> 4], 1).flatten(0, 1)
        case "row_words":
            return unpack_words(stored, bits)
        case "column_words":
            return unpack_words(stored.T, bits)
        case "interleaved_words":
            return unpack_words(stored, bits, interleaved=True).T


def own_coding(kind: str, inputs: int) -> Coding | None:
    """What --quantization makes."""
    if kind == "int4":
        return Coding("int4", BLOCK, "bfloat16", zeros=True)
    return Coding("int8", -(-inputs // BLOCK) * BLOCK) if kind == "int8" else None


def quantize(rows: Tensor, coding: Coding) -> Coded:
    """To one of `own_coding`. A weight that is not finite leaves a scale that is not."""
    inputs, rows = rows.shape[1], rows.float()
    if coding.levels == "int8":
        scales = rows.abs().amax(1, keepdim=True) / 127
        return Coded(coding, "bytes", inputs, (rows / scales).nan_to_num().round().char(), scales)
    blocks = torch.nn.functional.pad(rows, (0, -inputs % BLOCK)).unflatten(1, (-1, BLOCK))
    low, high = blocks.amin(2, keepdim=True).clamp(max=0), blocks.amax(2, keepdim=True).clamp(min=0)
    best: list[Tensor] = []
    for steps in (14.5, 15, 15.5, 16, 16.5):  # A finer grid clips the ends, and may still be best.
        step = ((high - low) / steps).bfloat16().float()
        zero = (-0.5 - (high + low) / 2 / step).nan_to_num().round().clamp(-8, 7)
        levels = ((blocks / step).nan_to_num().round() + zero).clamp(-8, 7)
        tried = [((levels - zero) * step - blocks).square().sum(2, True), levels, step, zero]
        best = [new.where(tried[0] < best[0], old) for new, old in zip(tried, best, strict=False)]
        best = best or tried
    levels, step, zero = (each.flatten(1) for each in best[1:])
    return Coded(coding, "bytes", inputs, levels[:, :inputs].char(), step, zero.char())
