"""Packing weight matrices, embedding lookup and matmul on the C++ kernels."""

import itertools
from collections.abc import Iterable, Sequence
from functools import cache

import torch
from torch import Tensor

from stoker.config import DTYPE_BYTES
from stoker.intmath import ceil_div, round_up
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, float_ptr, int_ptr, matrix_view, require
from stoker.ops.interface.matrices import Layout, MatrixOps
from stoker.ops.interface.quantized import BLOCK, INPUT_MULTIPLE, Coded, Coding

_NATIVE_DTYPES = {getattr(torch, name): getattr(_kernels.Dtype, name) for name in DTYPE_BYTES}
_BITS = {"int8": 8, "int4": 4}
_CACHE_LINE_BYTES = 64


class CpuMatrices(CpuBase, MatrixOps):
    """The weight matrix operations on the C++ kernels. csrc/matmul_kernels.h has the formats."""

    def matrices(self, layouts: Sequence[Layout]) -> list[_kernels.PackedMatrix]:
        sizes = list(map(self.matrix_bytes, layouts))
        addresses = itertools.accumulate(sizes, initial=self._reserve(sum(sizes)))
        return list(map(_make_matrix, layouts, addresses))

    def matrix_bytes(self, layout: Layout) -> int:
        return _segment_offsets(layout)[-1]

    def fill(self, matrix: _kernels.PackedMatrix, first: int, rows: Tensor) -> None:
        count, inputs = rows.shape
        fits = inputs == matrix.inputs and 0 <= first <= matrix.outputs - count
        require(fits and rows.is_contiguous(), "rows that do not fit the matrix")
        segment = _segment_of(matrix, first, count)
        require(not segment.spec.group_size, "floats for a pre-quantized matrix")
        self._dispatcher.pack_weights(
            rows.data_ptr(), _NATIVE_DTYPES[rows.dtype], first, count, segment
        )

    def fill_coded(self, matrix: _kernels.PackedMatrix, first: int, coded: Coded) -> bool:
        qweight, scales, zeros, perm = coded.levels, coded.scales, coded.zeros, coded.order
        count = len(scales)
        inputs = matrix.inputs
        segment = _segment_of(matrix, first, count)
        spec = segment.spec
        bytes_per_output = inputs * segment.bits // 8
        # A count that should be even and is not gives a fraction, which no shape matches.
        rows, row_bytes = {
            "bytes": (count, inputs),
            "row_pairs": (count / 2, inputs),
            "row_words": (count, bytes_per_output),
            "column_words": (bytes_per_output // 4, 4 * count),
            "interleaved_words": (inputs, count / 2),
        }[coded.packing]
        require(
            (spec.group_size, segment.bits) == (coded.coding.span, coded.coding.bits)
            and qweight.is_contiguous()
            and (len(qweight), qweight[0].nbytes) == (rows, row_bytes)
            and scales.shape == (count, ceil_div(inputs, spec.group_size))
            and spec.has_zeros == (zeros is not None and zeros.nbytes == scales.numel())
            and spec.act_order == (perm is not None and len(perm) == inputs),
            "quantized weights that do not fit the matrix",
        )
        stored = qweight.data_ptr(), len(qweight), int(row_bytes), int(row_bytes)
        packing = getattr(_kernels.Packing, coded.packing)
        if not _kernels.pack_qweight(stored, packing, first, count, segment):
            return False
        zeros_ptr = 0 if zeros is None else zeros.data_ptr()
        _kernels.pack_scales(float_ptr(scales), zeros_ptr, first, count, segment)
        if perm is not None:
            _kernels.apply_act_order(int_ptr(perm), segment)
        return True

    def embed(self, table: _kernels.PackedMatrix, ids: Tensor, lowest: int = 0) -> Tensor:
        out = self._buffers.new(ids.numel(), table.inputs)
        self._dispatcher.embed(table, int_ptr(ids), lowest, matrix_view(out))
        return out

    def linear(
        self, x: Tensor, weight: _kernels.PackedMatrix, bias: Tensor | None = None
    ) -> Tensor:
        require(x.shape[1] == weight.inputs, "rows that do not fit the matrix")
        out = self._buffers.new(x.shape[0], weight.outputs)
        self._dispatcher.linear(
            matrix_view(x), weight, 0 if bias is None else float_ptr(bias), out.data_ptr()
        )
        return out


def _segment_of(matrix: _kernels.PackedMatrix, first: int, count: int) -> _kernels.PackedMatrix:
    require(0 <= first < matrix.outputs, "rows that do not fit the matrix")
    segment = matrix.segment_of(first)
    require(first + count <= segment.last, "rows that do not fit the matrix")
    return segment


def _make_matrix(matrix_format: Layout, address: int) -> _kernels.PackedMatrix:
    addresses = [address + offset for offset in _segment_offsets(matrix_format)]
    segments = _make_segments(matrix_format, addresses)
    return _kernels.join_segments(address, segments) if len(segments) > 1 else segments[0]


@cache  # A model's thousands of experts have only a few formats among them.
def _segment_offsets(matrix_format: Layout) -> tuple[int, ...]:
    """The byte offset of each segment, and then the matrix's size.

    A matrix of several segments starts with their descriptors, from which the kernels find them.
    """
    segments = _make_segments(matrix_format, itertools.repeat(0))
    header_bytes = len(segments) * _kernels.SEGMENT_DESCRIPTOR_BYTES if len(segments) > 1 else 0
    sizes = (round_up(segment.bytes, _CACHE_LINE_BYTES) for segment in segments)
    return tuple(itertools.accumulate(sizes, initial=header_bytes))


def _make_segments(matrix_format: Layout, addresses: Iterable[int]) -> list[_kernels.PackedMatrix]:
    outputs, inputs, weight_format, specs, _ = matrix_format
    require(inputs % 2 == 0 and max(outputs, inputs) < 2**30, "a matrix that they cannot pack")
    segments = []
    start = 0
    for (stop, spec), address in zip(specs or [(outputs, None)], addresses, strict=False):
        bits = spec.bits if spec else _BITS.get(weight_format, 0)
        dtype = getattr(_kernels.Dtype, "float32" if bits else weight_format)
        native = _native_spec(spec, inputs) if spec else _kernels.QuantSpec()
        segments.append(
            _kernels.PackedMatrix(address, dtype, bits, outputs, inputs, native, start, stop)
        )
        start = stop
    return segments


def _native_spec(spec: Coding, inputs: int) -> _kernels.QuantSpec:
    is_aligned = inputs % INPUT_MULTIPLE == 0 and spec.span % BLOCK == 0
    require(is_aligned, "a matrix that they cannot pack")
    is_fp8 = spec.levels == "fp8"
    scale_dtype = getattr(_kernels.Dtype, spec.scales)
    flags = spec.shared, spec.zeros, spec.ordered, spec.exact or is_fp8
    return _kernels.QuantSpec(spec.span, scale_dtype, is_fp8, *flags)
