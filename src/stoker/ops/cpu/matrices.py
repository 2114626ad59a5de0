"""Weights: room for them, filling it, and products with them."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from stoker.config import DTYPE_BYTES
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, floats, ints, require, round_up, view
from stoker.ops.interface.matrices import Layout, MatrixOps
from stoker.ops.interface.quantized import BLOCK, INPUT_MULTIPLE, Coded, Coding

_NATIVE = {getattr(torch, name): getattr(_kernels.Dtype, name) for name in DTYPE_BYTES}
_BITS = {"int8": 8, "int4": 4}
_LINE = 64


class CpuMatrices(CpuBase, MatrixOps):
    def matrices(self, layouts: Sequence[Layout]) -> list[_kernels.Matrix]:
        sizes = list(map(self.matrix_bytes, layouts))
        addresses = itertools.accumulate(sizes, initial=self._reserve(sum(sizes)))
        return list(map(_matrix, layouts, addresses))

    def matrix_bytes(self, layout: Layout) -> int:
        return _offsets(layout)[-1]

    def fill(self, matrix: _kernels.Matrix, first: int, rows: Tensor) -> None:
        count, inputs = rows.shape
        fits = inputs == matrix.inputs and 0 <= first <= matrix.outputs - count
        require(fits and rows.is_contiguous(), "rows that do not fit the matrix")
        piece = _holder(matrix, first, count)
        require(not piece.coding.span, "floats for a quantized matrix")
        self._device.pack(rows.data_ptr(), _NATIVE[rows.dtype], first, count, piece)

    def fill_coded(self, matrix: _kernels.Matrix, first: int, coded: Coded) -> bool:
        levels, scales, zeros, order = coded.levels, coded.scales, coded.zeros, coded.order
        count, inputs = len(scales), matrix.inputs
        piece = _holder(matrix, first, count)
        coding, words = piece.coding, inputs * piece.bits // 8
        rows, size = {
            "bytes": (count, inputs),
            "row_pairs": (count / 2, inputs),
            "row_words": (count, words),
            "column_words": (words // 4, 4 * count),
            "interleaved_words": (inputs, count / 2),
        }[coded.packing]
        require(
            (coding.span, piece.bits) == (coded.coding.span, coded.coding.bits)
            and levels.is_contiguous()
            and (len(levels), levels[0].nbytes) == (rows, size)
            and scales.shape == (count, -(-inputs // coding.span))
            and coding.zeros == (zeros is not None and zeros.nbytes == scales.numel())
            and coding.ordered == (order is not None and len(order) == inputs),
            "levels that do not fit the matrix",
        )
        stored = levels.data_ptr(), len(levels), int(size), int(size)
        packing = getattr(_kernels.Packing, coded.packing)
        if not _kernels.pack_levels(stored, packing, first, count, piece):
            return False
        zeros_at = 0 if zeros is None else zeros.data_ptr()
        _kernels.pack_scales(floats(scales), zeros_at, first, count, piece)
        if order is not None:
            _kernels.reorder(ints(order), piece)
        return True

    def embed(self, table: _kernels.Matrix, ids: Tensor, lowest: int = 0) -> Tensor:
        out = self._buffers.new(ids.numel(), table.inputs)
        self._device.embed(table, ints(ids), lowest, view(out))
        return out

    def linear(self, x: Tensor, weight: _kernels.Matrix, bias: Tensor | None = None) -> Tensor:
        require(x.shape[1] == weight.inputs, "rows that do not fit the matrix")
        out = self._buffers.new(x.shape[0], weight.outputs)
        self._device.linear(view(x), weight, 0 if bias is None else floats(bias), out.data_ptr())
        return out


def _holder(matrix: _kernels.Matrix, first: int, count: int) -> _kernels.Matrix:
    require(0 <= first < matrix.outputs, "rows that do not fit the matrix")
    piece = matrix.holder(first)
    require(first + count <= piece.last, "rows that do not fit the matrix")
    return piece


def _matrix(layout: Layout, address: int) -> _kernels.Matrix:
    pieces = _pieces(layout, [address + offset for offset in _offsets(layout)])
    return _kernels.join(address, pieces) if pieces[1:] else pieces[0]


@cache  # A model's thousands of experts have a few layouts between them.
def _offsets(layout: Layout) -> tuple[int, ...]:
    """Of each piece, and of the end. Several are first listed, for the kernels to find."""
    pieces = _pieces(layout, itertools.repeat(0))
    listing = len(pieces) * _kernels.PIECE_BYTES if pieces[1:] else 0
    sizes = (round_up(piece.bytes, _LINE) for piece in pieces)
    return tuple(itertools.accumulate(sizes, initial=listing))


def _pieces(layout: Layout, addresses: Iterable[int]) -> list[_kernels.Matrix]:
    outputs, inputs, kind, runs, _ = layout
    require(inputs % 2 == 0 and max(outputs, inputs) < 2**30, "a matrix that they cannot pack")
    pieces, first = [], 0
    for (last, coding), address in zip(runs or [(outputs, None)], addresses, strict=False):
        bits = coding.bits if coding else _BITS.get(kind, 0)
        dtype = getattr(_kernels.Dtype, "float32" if bits else kind)
        native = _coding(coding, inputs) if coding else _kernels.Coding()
        pieces.append(_kernels.Matrix(address, dtype, bits, outputs, inputs, native, first, last))
        first = last
    return pieces


def _coding(coding: Coding, inputs: int) -> _kernels.Coding:
    require(not (inputs % INPUT_MULTIPLE or coding.span % BLOCK), "a matrix that they cannot pack")
    fp8, scales = coding.levels == "fp8", getattr(_kernels.Dtype, coding.scales)
    flags = coding.shared, coding.zeros, coding.ordered, coding.exact or fp8
    return _kernels.Coding(coding.span, scales, fp8, *flags)
