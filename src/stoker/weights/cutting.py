"""A rank's cut of a matrix that came quantized."""

import math

import torch
from torch import Tensor

from stoker.checkpoint.tensors import Stored
from stoker.ops.interface.quantized import BLOCK, INPUT_MULTIPLE, PANEL, Coded, Coding, Packing
from stoker.ops.reference.quantized import unpack_levels
from stoker.weights.reading import read_whole
from stoker.weights.share import Cut


def cut_coding(coding: Coding, cut: Cut) -> Coding | None:
    """None if the cut has no spans of one length, and must be held as floats."""
    edges = [edge for run in cut.runs for edge in (run.start, run.stop)]
    if cut.axis == 0:
        return coding._replace(shared=coding.shared and not math.gcd(*edges) % PANEL)
    (run,) = cut.runs
    if coding.ordered or len(run) % INPUT_MULTIPLE:
        return None
    if run.start // coding.span == (run.stop - 1) // coding.span:
        return coding._replace(span=-(-len(run) // BLOCK) * BLOCK)
    span = math.gcd(coding.span, run.start)  # A scale is repeated for each piece of its span.
    return None if span % BLOCK else coding._replace(span=span)


def read_levels(stored: Stored, packing: Packing, bits: int, axis: int, run: range) -> Tensor:
    """Some outputs or inputs, as one signed byte a level."""
    word = 32 // bits
    # For outputs and for inputs: the stored axis, and the levels in one step along it.
    along, each = {
        "bytes": ((0, 1), (1, 1)),
        "row_pairs": ((0, 2), (1, 1)),
        "row_words": ((0, 1), (1, word)),
        "column_words": ((1, 1), (0, word)),
        "interleaved_words": ((1, word), (0, 1)),
    }[packing][axis]
    packed = read_whole(stored, Cut(along, (range(run.start // each, -(-run.stop // each)),)))
    return unpack_levels(packed, packing, bits).narrow(axis, run.start % each, len(run))


def cut_coded(whole: Coded, levels: Tensor, cut: Cut) -> Coded:
    """`levels` are those of the cut. One that `cut_coding` refuses has a scale for each input."""
    coding, order, inputs = cut_coding(whole.coding, cut), whole.order, whole.inputs
    chosen = torch.cat([torch.arange(run.start, run.stop) for run in cut.runs])
    if cut.axis == 1:
        places = chosen if order is None else order.argsort()[chosen]
        coding = coding or whole.coding._replace(span=1, ordered=False)
        chosen, order, inputs = places[:: coding.span] // whole.coding.span, None, len(chosen)
    assert coding
    zeros = None if whole.zeros is None else whole.zeros.index_select(cut.axis, chosen)
    scales = whole.scales.index_select(cut.axis, chosen)
    return Coded(coding, "bytes", inputs, levels, scales, zeros, order)
