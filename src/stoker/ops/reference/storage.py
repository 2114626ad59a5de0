"""Weight matrices as plain tensors at their stored size, which torch and Triton can both read."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.errors import CheckpointError
from stoker.intmath import ceil_div, round_up
from stoker.ops.interface.matrices import Layout
from stoker.ops.interface.quantized import BLOCK, PANEL, Coded, Coding
from stoker.ops.reference.base import TORCH
from stoker.ops.reference.quantized import own_coding, unpack_levels

_ALIGNMENT = 256
_Shape = tuple[tuple[int, ...], torch.dtype]


class Piece(NamedTuple):
    """A range of a matrix's outputs that have one format.

    Each tensor's first dimension runs over the matrices of a stack. Float weights are then
    [outputs, inputs], as in torch. Quantized ones are [inputs, outputs], sorted by group, and
    scales and zeros are [groups, outputs]. An int4 byte holds inputs i and i + 16 of a quant block,
    each plus 8.
    """

    first: int
    last: int
    coding: Coding | None
    levels: Tensor  # Or the float weights, if `spec` is None.
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None

    @property
    def sharing(self) -> int:
        """How many consecutive outputs share a scale."""
        return PANEL if self.coding and self.coding.shared else 1

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.levels, self.scales, self.zeros, self.order

    def of(self, selection: Tensor | slice) -> "Piece":
        """The same segment of some of the stack's matrices."""
        return self._with_tensors(
            [None if each is None else each[selection] for each in self.tensors]
        )

    def floats(self, outputs: Tensor | slice, inputs: int) -> Tensor:
        """Return some outputs' weights as [stack, outputs, inputs].

        It decodes with float arithmetic only, which every device supports.
        """
        if self.coding is None or self.scales is None:
            return self.levels[:, outputs]
        qweight = self.levels[..., outputs].float()
        device = qweight.device
        if self.coding.levels == "int4":
            pairs = qweight.unflatten(1, (-1, BLOCK // 2))
            high = (pairs / 16).floor()
            qweight = torch.cat([pairs - 16 * high, high], 2).flatten(1, 2)[:, :inputs] - 8
        elif self.coding.levels == "fp8":
            sign, exponent, mantissa = qweight // 128, qweight % 128 // 8, qweight % 8
            significand = torch.where(exponent > 0, mantissa + 8, mantissa)
            qweight = (1 - 2 * sign) * significand * (exponent.clamp(min=1) - 10).exp2()
        groups = torch.arange(inputs, device=device) // self.coding.span
        if self.zeros is not None:
            qweight -= self.zeros[..., outputs][:, groups]
        scale_indices = torch.arange(self.last - self.first, device=device)[outputs] // self.sharing
        qweight *= self.scales[..., scale_indices][:, groups]
        if self.order is not None:
            perm = self.order.long()[..., None].expand_as(qweight)
            qweight = torch.empty_like(qweight).scatter_(1, perm, qweight)
        return qweight.mT

    def packed(self, first_row: int, quantized: Coded) -> Iterator[tuple[Tensor, Tensor]]:
        """Repack the outputs from `first_row` on, and yield (source, destination) pairs to copy.

        Raises ValueError if a value is invalid for its type.
        """
        assert self.coding
        assert self.scales is not None
        qweight = unpack_levels(quantized.levels, quantized.packing, self.coding.bits)
        outputs = slice(first_row - self.first, first_row - self.first + len(quantized.scales))
        qweight = qweight.view(self.levels.dtype if self.coding.bits == 8 else torch.int8)
        qweight = qweight[: len(quantized.scales), : quantized.inputs]
        if quantized.order is not None and self.order is not None:
            qweight = qweight.index_select(1, quantized.order)
            yield quantized.order, self.order[0]
        if self.coding.levels == "fp8" and ((qweight & 127) == 127).any():
            raise ValueError
        if self.coding.levels == "int4":
            if ((qweight < -8) | (qweight > 7)).any():
                raise ValueError
            padding = round_up(quantized.inputs, BLOCK) - quantized.inputs
            padded = torch.nn.functional.pad(qweight + 8, (0, padding))
            low, high = padded.view(torch.uint8).unflatten(1, (-1, 2, BLOCK // 2)).unbind(2)
            qweight = (low + 16 * high).flatten(1)
        yield qweight.T, self.levels[0, :, outputs]
        scale_range = slice(outputs.start // self.sharing, ceil_div(outputs.stop, self.sharing))
        yield quantized.scales[:: self.sharing].T, self.scales[0, :, scale_range]
        if quantized.zeros is not None and self.zeros is not None:
            yield quantized.zeros.T, self.zeros[0, :, outputs]

    def _with_tensors(self, tensors: Sequence[Tensor | None]) -> "Piece":
        qweight, scales, zeros, perm = tensors
        assert qweight is not None
        return Piece(self.first, self.last, self.coding, qweight, scales, zeros, perm)


class Matrices(NamedTuple):
    """One weight matrix, or a stack of them, as a list of segments."""

    layout: Layout
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return len(self.pieces[0].levels)

    def holder(self, output: int) -> Piece:
        return next(segment for segment in self.pieces if output < segment.last)


@cache  # A model's thousands of experts have only a few formats among them.
def bytes_of(matrix_format: Layout) -> int:
    return sum(
        _aligned_bytes(shape)
        for *_, shapes in _segment_shapes(matrix_format)
        for shape in shapes
        if shape
    )


def carve(matrix_format: Layout, memory: Tensor, offset: int) -> Matrices:
    """View the bytes of `memory` from `offset` on as a matrix of this format."""

    def view_next(shape: _Shape) -> Tensor:
        nonlocal offset
        sizes, dtype = shape
        data = memory[offset : offset + math.prod(sizes) * dtype.itemsize]
        offset += _aligned_bytes(shape)
        return data.view(dtype).view(1, *sizes)

    segments = []
    for start, stop, spec, (qweight_shape, *other_shapes) in _segment_shapes(matrix_format):
        assert qweight_shape
        qweight = view_next(qweight_shape)
        others = [view_next(shape) if shape else None for shape in other_shapes]
        segments.append(Piece(start, stop, spec, qweight, *others))
    return Matrices(matrix_format, segments)


def stack(matrices: Sequence[Matrices]) -> Matrices:
    """View matrices as one stack. They were allocated in order, so they are evenly spaced."""
    strides = {_byte_offset(b) - _byte_offset(a) for a, b in pairwise(matrices)}
    if len({each.layout for each in matrices}) > 1 or len(strides) > 1:
        raise CheckpointError(
            "The experts of one layer are stored in different formats.",
            "Only the CPU's kernels can mix them.",
        )
    stride = strides.pop() if strides else 0

    def as_stack(x: Tensor) -> Tensor:
        return x.as_strided((len(matrices), *x.shape[1:]), (stride // x.itemsize, *x.stride()[1:]))

    segments = [
        segment._with_tensors([None if x is None else as_stack(x) for x in segment.tensors])
        for segment in matrices[0].pieces
    ]
    return Matrices(matrices[0].layout, segments)


def _byte_offset(matrix: Matrices) -> int:
    qweight = matrix.pieces[0].levels
    return int(qweight.storage_offset()) * qweight.itemsize


def _aligned_bytes(shape: _Shape) -> int:
    sizes, dtype = shape
    return round_up(math.prod(sizes) * dtype.itemsize, _ALIGNMENT)


def _segment_shapes(
    matrix_format: Layout,
) -> Iterator[tuple[int, int, Coding | None, list[_Shape | None]]]:
    """Yield each segment's range of outputs, its quantization, and its tensors' shapes."""
    inputs = matrix_format.inputs
    start = 0
    for stop, stored_spec in matrix_format.pieces or [(matrix_format.outputs, None)]:
        spec = stored_spec or own_coding(matrix_format.format, inputs)
        outputs = stop - start
        shapes: list[_Shape | None]
        if spec is None:
            shapes = [((outputs, inputs), TORCH[matrix_format.format])]
        else:
            rows = round_up(inputs, BLOCK) // 2 if spec.bits == 4 else inputs
            num_groups = ceil_div(inputs, spec.span)
            scales_per_group = ceil_div(outputs, PANEL) if spec.shared else outputs
            shapes = [
                ((rows, outputs), torch.int8 if spec.levels == "int8" else torch.uint8),
                ((num_groups, scales_per_group), TORCH[spec.scales]),
                ((num_groups, outputs), torch.int8) if spec.zeros else None,
                ((inputs,), torch.int32) if spec.ordered else None,
            ]
        yield start, stop, spec, shapes
        start = stop
