"""Matrices as plain tensors at their stored size, which torch and Triton can both read."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.errors import CheckpointError
from stoker.ops.interface.matrices import Layout
from stoker.ops.interface.quantized import BLOCK, PANEL, Coded, Coding
from stoker.ops.reference.base import TORCH
from stoker.ops.reference.quantized import own_coding, unpack_levels

_LINE = 256
_Shape = tuple[tuple[int, ...], torch.dtype]


class Piece(NamedTuple):
    """Some outputs with one coding. Each tensor's first dimension is along a stack.

    Floats are [outputs, inputs], as torch likes them. Levels are [inputs, outputs], span by span,
    and so are scales and zeros. A byte of int4 has inputs i and i + 16 of a block, plus 8 each.
    """

    first: int
    last: int
    coding: Coding | None
    levels: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None
    order: Tensor | None = None

    @property
    def sharing(self) -> int:
        """Outputs that have one scale."""
        return PANEL if self.coding and self.coding.shared else 1

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.levels, self.scales, self.zeros, self.order

    def of(self, which: Tensor | slice) -> "Piece":
        """Some of the stack."""
        return self._with([None if each is None else each[which] for each in self.tensors])

    def floats(self, outputs: Tensor | slice, inputs: int) -> Tensor:
        """[stack, outputs, inputs]. The levels are decoded by what any device can do."""
        if self.coding is None or self.scales is None:
            return self.levels[:, outputs]
        levels, device = self.levels[..., outputs].float(), self.levels.device
        if self.coding.levels == "int4":
            pairs = levels.unflatten(1, (-1, BLOCK // 2))
            high = (pairs / 16).floor()
            levels = torch.cat([pairs - 16 * high, high], 2).flatten(1, 2)[:, :inputs] - 8
        elif self.coding.levels == "fp8":
            sign, power, rest = levels // 128, levels % 128 // 8, levels % 8
            levels = (1 - 2 * sign) * (rest + 8 * (power > 0)) * (power.clamp(min=1) - 10).exp2()
        spans = torch.arange(inputs, device=device) // self.coding.span
        if self.zeros is not None:
            levels -= self.zeros[..., outputs][:, spans]
        owners = torch.arange(self.last - self.first, device=device)[outputs] // self.sharing
        levels *= self.scales[..., owners][:, spans]
        if self.order is not None:
            places = self.order.long()[..., None].expand_as(levels)
            levels = torch.empty_like(levels).scatter_(1, places, levels)
        return levels.mT

    def packed(self, first: int, coded: Coded) -> Iterator[tuple[Tensor, Tensor]]:
        """What to copy, and where to, for these outputs. Raises ValueError for a bad level."""
        assert self.coding
        assert self.scales is not None
        levels = unpack_levels(coded.levels, coded.packing, self.coding.bits)
        own = slice(first - self.first, first - self.first + len(coded.scales))
        levels = levels.view(self.levels.dtype if self.coding.bits == 8 else torch.int8)
        levels = levels[: len(coded.scales), : coded.inputs]
        if coded.order is not None and self.order is not None:
            levels = levels.index_select(1, coded.order)
            yield coded.order, self.order[0]
        if self.coding.levels == "fp8" and ((levels & 127) == 127).any():
            raise ValueError
        if self.coding.levels == "int4":
            if ((levels < -8) | (levels > 7)).any():
                raise ValueError
            whole = torch.nn.functional.pad(levels + 8, (0, -coded.inputs % BLOCK))
            low, high = whole.view(torch.uint8).unflatten(1, (-1, 2, BLOCK // 2)).unbind(2)
            levels = (low + 16 * high).flatten(1)
        yield levels.T, self.levels[0, :, own]
        shared = slice(own.start // self.sharing, -(-own.stop // self.sharing))
        yield coded.scales[:: self.sharing].T, self.scales[0, :, shared]
        if coded.zeros is not None and self.zeros is not None:
            yield coded.zeros.T, self.zeros[0, :, own]

    def _with(self, tensors: Sequence[Tensor | None]) -> "Piece":
        levels, scales, zeros, order = tensors
        assert levels is not None
        return self._replace(levels=levels, scales=scales, zeros=zeros, order=order)


class Matrices(NamedTuple):
    """One matrix, or a stack of them."""

    layout: Layout
    pieces: list[Piece]

    @property
    def size(self) -> int:
        return len(self.pieces[0].levels)

    def holder(self, output: int) -> Piece:
        return next(piece for piece in self.pieces if output < piece.last)


@cache  # A model's thousands of experts have a few layouts between them.
def bytes_of(layout: Layout) -> int:
    return sum(_bytes(shape) for *_, shapes in _shapes(layout) for shape in shapes if shape)


def carve(layout: Layout, memory: Tensor, at: int) -> Matrices:
    def take(shape: _Shape) -> Tensor:
        nonlocal at
        (sizes, dtype), first, at = shape, at, at + _bytes(shape)
        return memory[first : first + math.prod(sizes) * dtype.itemsize].view(dtype).view(1, *sizes)

    pieces = []
    for first, last, coding, (levels, *others) in _shapes(layout):
        assert levels
        pieces.append(Piece(first, last, coding, take(levels), *(s and take(s) for s in others)))
    return Matrices(layout, pieces)


def stack(matrices: Sequence[Matrices]) -> Matrices:
    """Those of a stack were declared in turn, so they lie evenly spaced."""
    steps = {_place(b) - _place(a) for a, b in pairwise(matrices)}
    if len({each.layout for each in matrices}) > 1 or len(steps) > 1:
        raise CheckpointError(
            "The experts of one layer are stored in different formats.",
            "Only the CPU's kernels can mix them.",
        )
    step = steps.pop() if steps else 0

    def spread(x: Tensor) -> Tensor:
        return x.as_strided((len(matrices), *x.shape[1:]), (step // x.itemsize, *x.stride()[1:]))

    layout, pieces = matrices[0]
    return Matrices(
        layout, [p._with([x if x is None else spread(x) for x in p.tensors]) for p in pieces]
    )


def _place(matrix: Matrices) -> int:
    levels = matrix.pieces[0].levels
    return int(levels.storage_offset()) * levels.itemsize


def _bytes(shape: _Shape) -> int:
    return -(-math.prod(shape[0]) * shape[1].itemsize // _LINE) * _LINE


def _shapes(layout: Layout) -> Iterator[tuple[int, int, Coding | None, list[_Shape | None]]]:
    first, inputs = 0, layout.inputs
    for last, stored in layout.pieces or [(layout.outputs, None)]:
        coding, count = stored or own_coding(layout.format, inputs), last - first
        shapes: list[_Shape | None] = []
        if coding is None:
            shapes += [((count, inputs), TORCH[layout.format])]
        else:
            rows = -(-inputs // BLOCK) * BLOCK // 2 if coding.bits == 4 else inputs
            spans, owners = (
                -(-inputs // coding.span),
                -(-count // PANEL) if coding.shared else count,
            )
            shapes += [
                ((rows, count), torch.int8 if coding.levels == "int8" else torch.uint8),
                ((spans, owners), TORCH[coding.scales]),
                ((spans, count), torch.int8) if coding.zeros else None,
                ((inputs,), torch.int32) if coding.ordered else None,
            ]
        yield first, last, coding, shapes
        first = last
