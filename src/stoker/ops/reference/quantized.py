"""The floats that a quantized matrix stands for."""

import torch
from torch import Tensor

from stoker.ops.interface.quantized import Coded, Packing


def unpack_words(words: Tensor, bits: int, *, interleaved: bool = False) -> Tensor:
    """Signed levels, along the last dimension."""
    places = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7]) if interleaved else torch.arange(32 // bits)
    unsigned: Tensor = (words[..., None] >> (places * bits).int()) & (2**bits - 1)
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
