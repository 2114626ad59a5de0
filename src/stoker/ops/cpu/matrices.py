"""Weights: room for them, filling it, and products with them."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.config import DTYPE_BYTES
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, floats, ints, require, view
from stoker.ops.interface.matrices import Layout, MatrixOps

_NATIVE = {getattr(torch, name): getattr(_kernels.Dtype, name) for name in DTYPE_BYTES}
_BITS = {"int8": 8, "int4": 4}


class CpuMatrices(CpuBase, MatrixOps):
    def matrices(self, layouts: Sequence[Layout]) -> list[_kernels.Matrix]:
        sizes = list(map(self.matrix_bytes, layouts))
        addresses = itertools.accumulate(sizes, initial=self._reserve(sum(sizes)))
        return list(map(_matrix, layouts, addresses))

    def matrix_bytes(self, layout: Layout) -> int:
        return _matrix(layout, 0).bytes

    def fill(self, matrix: _kernels.Matrix, first: int, rows: Tensor) -> None:
        count, inputs = rows.shape
        fits = inputs == matrix.inputs and 0 <= first <= matrix.outputs - count
        require(fits and rows.is_contiguous(), "rows that do not fit the matrix")
        self._device.pack(rows.data_ptr(), _NATIVE[rows.dtype], first, count, matrix)

    def embed(self, table: _kernels.Matrix, ids: Tensor) -> Tensor:
        out = self._buffers.new(ids.numel(), table.inputs)
        self._device.embed(table, ints(ids), view(out))
        return out

    def linear(self, x: Tensor, weight: _kernels.Matrix, bias: Tensor | None = None) -> Tensor:
        require(x.shape[1] == weight.inputs, "rows that do not fit the matrix")
        out = self._buffers.new(x.shape[0], weight.outputs)
        self._device.linear(view(x), weight, 0 if bias is None else floats(bias), out.data_ptr())
        return out


def _matrix(layout: Layout, address: int) -> _kernels.Matrix:
    outputs, inputs, kind = layout
    require(inputs % 2 == 0 and max(outputs, inputs) < 2**30, "a matrix that they cannot pack")
    bits = _BITS.get(kind, 0)
    native = getattr(_kernels.Dtype, "float32" if bits else kind)
    return _kernels.Matrix(address, native, bits, outputs, inputs)
