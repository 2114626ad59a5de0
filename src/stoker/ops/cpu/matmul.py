"""Packing weight matrices, embedding lookup and matmul on the C++ kernels."""

import itertools
import mmap
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from stoker import system
from stoker.config import DTYPE_BYTES
from stoker.intmath import ceil_div, round_up
from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, float_ptr, int_ptr, matrix_view, require
from stoker.ops.interface.matmul import MatrixFormat, MatrixOps
from stoker.ops.interface.quantization import (
    IN_FEATURES_MULTIPLE,
    MXFP4,
    NVFP4,
    QUANT_BLOCK,
    QuantizedTensor,
    QuantSpec,
)

_NATIVE_DTYPES = {getattr(torch, name): getattr(_kernels.Dtype, name) for name in DTYPE_BYTES}
_BITS = {"int8": 8, "int4": 4}
_CACHE_LINE_BYTES = 64


class CpuMatrices(CpuBase, MatrixOps):
    """The weight matrix operations on the C++ kernels. csrc/matmul_kernels.h has the formats."""

    def allocate_matrices(self, formats: Sequence[MatrixFormat]) -> list[_kernels.PackedMatrix]:
        # Compression moves its matrices down within a mapping of their own.
        compressible = list(filter(self._is_compressible, formats))
        others = self._allocate([each for each in formats if not self._is_compressible(each)], 0)
        slack = sum(_make_matrix(each, 0).compression_slack for each in compressible)
        matrices = self._allocate(compressible, slack)
        self._uncompressed.append((self._memory[-1], matrices))
        sources = {True: iter(matrices), False: iter(others)}
        return [next(sources[self._is_compressible(each)]) for each in formats]

    def compress_matrices(self, tick: Callable[[], None]) -> None:
        while self._uncompressed:
            memory, matrices = self._uncompressed.pop()
            start = end = system.address_of(memory)
            for matrix in matrices:
                end = self._dispatcher.compress_weights(matrix, end)
                tick()
            system.release_tail(memory, end - start)

    def matrix_bytes(self, matrix_format: MatrixFormat) -> int:
        return _segment_offsets(matrix_format)[-1]

    def load_rows(self, matrix: _kernels.PackedMatrix, first_row: int, rows: Tensor) -> None:
        count, inputs = rows.shape
        fits = inputs == matrix.inputs and 0 <= first_row <= matrix.outputs - count
        require(fits and rows.is_contiguous(), "rows that do not fit the matrix")
        segment = _segment_of(matrix, first_row, count)
        require(not segment.spec.group_size, "floats for a pre-quantized matrix")
        self._dispatcher.pack_weights(
            rows.data_ptr(), _NATIVE_DTYPES[rows.dtype], first_row, count, segment
        )

    def load_quantized(
        self, matrix: _kernels.PackedMatrix, first_row: int, quantized: QuantizedTensor
    ) -> bool:
        qweight, scales, zeros, perm = (
            quantized.qweight,
            quantized.scales,
            quantized.zeros,
            quantized.perm,
        )
        count = len(scales)
        inputs = matrix.inputs
        segment = _segment_of(matrix, first_row, count)
        spec, expected = segment.spec, _native_spec(quantized.spec, inputs)
        global_scales = quantized.global_scales
        bytes_per_output = inputs * segment.bits // 8
        # A count that should be even and is not gives a fraction, which no shape matches.
        rows, row_bytes = {
            "bytes": (count, inputs),
            "row_pairs": (count / 2, inputs),
            "column_pairs": (count, bytes_per_output),
            "row_words": (count, bytes_per_output),
            "column_words": (bytes_per_output // 4, 4 * count),
            "interleaved_words": (inputs, count / 2),
        }[quantized.packing]
        require(
            (spec.group_size, spec.fp4) == (expected.group_size, expected.fp4)
            and segment.bits == quantized.spec.bits
            and qweight.is_contiguous()
            and (len(qweight), qweight[0].nbytes) == (rows, row_bytes)
            and scales.shape == (count, ceil_div(inputs, quantized.spec.group_size))
            and spec.has_zeros == (zeros is not None and zeros.nbytes == scales.numel())
            and spec.act_order == (perm is not None and len(perm) == inputs)
            and (spec.fp4 == _kernels.Fp4.nvfp4)
            == (global_scales is not None and global_scales.shape == (count,)),
            "quantized weights that do not fit the matrix",
        )
        stored = qweight.data_ptr(), len(qweight), int(row_bytes), int(row_bytes)
        # Four pairs of columns are one little-endian word.
        packing = getattr(_kernels.Packing, quantized.packing.replace("column_pairs", "row_words"))
        if not _kernels.pack_qweight(stored, packing, first_row, count, segment):
            return False
        if quantized.spec.is_fp4:
            global_ptr = 0 if global_scales is None else float_ptr(global_scales)
            _kernels.pack_fp4_scales(float_ptr(scales), global_ptr, first_row, count, segment)
            return True
        zeros_ptr = 0 if zeros is None else zeros.data_ptr()
        _kernels.pack_scales(float_ptr(scales), zeros_ptr, first_row, count, segment)
        if perm is not None:
            _kernels.apply_act_order(int_ptr(perm), segment)
        return True

    def embed(
        self, table: _kernels.PackedMatrix, input_ids: Tensor, vocab_start: int = 0
    ) -> Tensor:
        out = self._buffers.new(input_ids.numel(), table.inputs)
        self._dispatcher.embed(table, int_ptr(input_ids), vocab_start, matrix_view(out))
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

    @cached_property
    def _uncompressed(self) -> list[tuple[mmap.mmap, list[_kernels.PackedMatrix]]]:
        """Each mapping that `compress_matrices` has yet to shrink, with its matrices in order."""
        return []

    def _is_compressible(self, matrix_format: MatrixFormat) -> bool:
        is_bfloat16 = matrix_format.weight_format == "bfloat16" and not matrix_format.segments
        return is_bfloat16 and self._dispatcher.can_compress

    def _allocate(
        self, formats: Sequence[MatrixFormat], offset: int
    ) -> list[_kernels.PackedMatrix]:
        """Lay matrices out in a new mapping, from this offset on."""
        sizes = list(map(self.matrix_bytes, formats))
        first = self._reserve(offset + sum(sizes)) + offset
        return list(map(_make_matrix, formats, itertools.accumulate(sizes, initial=first)))


def _segment_of(matrix: _kernels.PackedMatrix, first: int, count: int) -> _kernels.PackedMatrix:
    require(0 <= first < matrix.outputs, "rows that do not fit the matrix")
    segment = matrix.segment_of(first)
    require(first + count <= segment.last, "rows that do not fit the matrix")
    return segment


def _make_matrix(matrix_format: MatrixFormat, address: int) -> _kernels.PackedMatrix:
    addresses = [address + offset for offset in _segment_offsets(matrix_format)]
    segments = _make_segments(matrix_format, addresses)
    return _kernels.join_segments(address, segments) if len(segments) > 1 else segments[0]


@cache  # A model's thousands of experts have only a few formats among them.
def _segment_offsets(matrix_format: MatrixFormat) -> tuple[int, ...]:
    """The byte offset of each segment, and then the matrix's size.

    A matrix of several segments starts with their descriptors, from which the kernels find them.
    """
    segments = _make_segments(matrix_format, itertools.repeat(0))
    header_bytes = len(segments) * _kernels.SEGMENT_DESCRIPTOR_BYTES if len(segments) > 1 else 0
    sizes = (round_up(segment.bytes, _CACHE_LINE_BYTES) for segment in segments)
    return tuple(itertools.accumulate(sizes, initial=header_bytes))


def _make_segments(
    matrix_format: MatrixFormat, addresses: Iterable[int]
) -> list[_kernels.PackedMatrix]:
    outputs, inputs = matrix_format.out_features, matrix_format.in_features
    require(inputs % 2 == 0 and max(outputs, inputs) < 2**30, "a matrix that they cannot pack")
    segments = []
    start = 0
    for (stop, bits, spec), address in zip(
        _segment_formats(matrix_format), addresses, strict=False
    ):
        dtype = getattr(_kernels.Dtype, "float32" if bits else matrix_format.weight_format)
        native = _native_spec(spec, inputs) if spec else _kernels.QuantSpec()
        segments.append(
            _kernels.PackedMatrix(address, dtype, bits, outputs, inputs, native, start, stop)
        )
        start = stop
    return segments


def _segment_formats(matrix_format: MatrixFormat) -> list[tuple[int, int, QuantSpec | None]]:
    """Where each segment ends, its bits (0 for floats), and any quantization that it came with."""
    bits = _BITS.get(matrix_format.weight_format, 0)
    if matrix_format.segments:
        return [(stop, spec.bits if spec else bits, spec) for stop, spec in matrix_format.segments]
    bits_by_stop: dict[int, int] = {}
    for outputs in matrix_format.sensitive_outputs:
        bits_by_stop.setdefault(outputs.start, bits)
        bits_by_stop[outputs.stop] = 5
    bits_by_stop.setdefault(matrix_format.out_features, bits)
    return [(stop, each, None) for stop, each in bits_by_stop.items() if stop]


def _native_spec(spec: QuantSpec, inputs: int) -> _kernels.QuantSpec:
    if spec.is_fp4:
        require(spec._replace(weight_only=True) in (NVFP4, MXFP4), "a matrix that they cannot pack")
        # The kernels keep the scales of a quant block together, and know their type.
        spec = spec._replace(group_size=QUANT_BLOCK, scale_dtype="float32")
    is_aligned = inputs % IN_FEATURES_MULTIPLE == 0 and spec.group_size % QUANT_BLOCK == 0
    require(is_aligned, "a matrix that they cannot pack")
    is_fp8 = spec.qtype == "fp8"
    scale_dtype = getattr(_kernels.Dtype, spec.scale_dtype)
    flags = spec.panel_scales, spec.has_zeros, spec.act_order, spec.weight_only or is_fp8
    fp4 = _kernels.Fp4[spec.qtype] if spec.is_fp4 else _kernels.Fp4.none
    return _kernels.QuantSpec(spec.group_size, scale_dtype, is_fp8, *flags, fp4)
