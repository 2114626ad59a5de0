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
from stoker.ops.interface.matmul import MatrixFormat
from stoker.ops.interface.quantization import PANEL, QUANT_BLOCK, QuantizedTensor, QuantSpec
from stoker.ops.reference.base import TORCH_DTYPES
from stoker.ops.reference.quantization import encode_scales, online_quant_spec, unpack_qweight

_ALIGNMENT = 256
_Shape = tuple[tuple[int, ...], torch.dtype]


class QuantSegment(NamedTuple):
    """A range of a matrix's outputs that have one format.

    Each tensor's first dimension runs over the matrices of a stack. Float weights are then
    [outputs, inputs], as in torch. Quantized ones are [inputs, outputs], sorted by group, and
    scales and zeros are [groups, outputs]. A byte of 4-bit weights holds inputs i and i + 16 of a
    quant block: integers plus 8, or E2M1 codes. FP4 scales are the bytes of their type.
    """

    start: int
    stop: int
    spec: QuantSpec | None
    qweight: Tensor  # Or the float weights, if `spec` is None.
    scales: Tensor | None = None
    zeros: Tensor | None = None
    perm: Tensor | None = None
    global_scales: Tensor | None = None

    @property
    def outputs_per_scale(self) -> int:
        """How many consecutive outputs share a scale."""
        return PANEL if self.spec and self.spec.panel_scales else 1

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.qweight, self.scales, self.zeros, self.perm, self.global_scales

    def select(self, selection: Tensor | slice) -> "QuantSegment":
        """The same segment of some of the stack's matrices."""
        return self._with_tensors(
            [None if each is None else each[selection] for each in self.tensors]
        )

    def dequantize(self, outputs: Tensor | slice, inputs: int) -> Tensor:
        """Return some outputs' weights as [stack, outputs, inputs].

        It decodes with float arithmetic only, which every device supports.
        """
        if self.spec is None or self.scales is None:
            return self.qweight[:, outputs]
        qweight = self.qweight[..., outputs].float()
        device = qweight.device
        if self.spec.bits == 4:
            pairs = qweight.unflatten(1, (-1, QUANT_BLOCK // 2))
            high = (pairs / 16).floor()
            qweight = torch.cat([pairs - 16 * high, high], 2).flatten(1, 2)[:, :inputs]
            qweight = _decode_float(qweight, 2, 1) if self.spec.is_fp4 else qweight - 8
        elif self.spec.qtype == "fp8":
            qweight = _decode_float(qweight, 4, 3)
        groups = torch.arange(inputs, device=device) // self.spec.group_size
        if self.zeros is not None:
            qweight -= self.zeros[..., outputs][:, groups]
        scale_indices = (
            torch.arange(self.stop - self.start, device=device)[outputs] // self.outputs_per_scale
        )
        scales = self.scales[..., scale_indices]
        if self.spec.scale_dtype == "e4m3":
            scales = _decode_float(scales.float(), 4, 3)
        elif self.spec.scale_dtype == "e8m0":
            scales = (scales.float() - 127).exp2()
        qweight *= scales[:, groups]
        if self.global_scales is not None:
            qweight *= self.global_scales[:, None, outputs]
        if self.perm is not None:
            perm = self.perm.long()[..., None].expand_as(qweight)
            qweight = torch.empty_like(qweight).scatter_(1, perm, qweight)
        return qweight.mT

    def pack(self, first_row: int, quantized: QuantizedTensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Repack the outputs from `first_row` on, and yield (source, destination) pairs to copy.

        Raises ValueError if a value is invalid for its type.
        """
        assert self.spec
        assert self.scales is not None
        qweight = unpack_qweight(quantized.qweight, quantized.packing, self.spec.bits)
        outputs = slice(first_row - self.start, first_row - self.start + len(quantized.scales))
        qweight = qweight.view(self.qweight.dtype if self.spec.bits == 8 else torch.int8)
        qweight = qweight[: len(quantized.scales), : quantized.in_features]
        if quantized.perm is not None and self.perm is not None:
            qweight = qweight.index_select(1, quantized.perm)
            yield quantized.perm, self.perm[0]
        if self.spec.qtype == "fp8" and ((qweight & 127) == 127).any():
            raise ValueError
        if self.spec.bits == 4:
            qweight = qweight if self.spec.is_fp4 else qweight + 8
            if ((qweight < 0) | (qweight > 15)).any():
                raise ValueError
            padding = round_up(quantized.in_features, QUANT_BLOCK) - quantized.in_features
            padded = torch.nn.functional.pad(qweight, (0, padding))
            low, high = padded.view(torch.uint8).unflatten(1, (-1, 2, QUANT_BLOCK // 2)).unbind(2)
            qweight = (low + 16 * high).flatten(1)
        yield qweight.T, self.qweight[0, :, outputs]
        scale_range = slice(
            outputs.start // self.outputs_per_scale, ceil_div(outputs.stop, self.outputs_per_scale)
        )
        scales = quantized.scales[:: self.outputs_per_scale]
        if self.spec.is_fp4:
            scales = encode_scales(scales, self.spec)
        yield scales.T, self.scales[0, :, scale_range]
        if quantized.global_scales is not None and self.global_scales is not None:
            yield quantized.global_scales, self.global_scales[0, outputs]
        if quantized.zeros is not None and self.zeros is not None:
            yield quantized.zeros.T, self.zeros[0, :, outputs]

    def _with_tensors(self, tensors: Sequence[Tensor | None]) -> "QuantSegment":
        qweight, *others = tensors
        assert qweight is not None
        return QuantSegment(self.start, self.stop, self.spec, qweight, *others)


class PackedMatrices(NamedTuple):
    """One weight matrix, or a stack of them, as a list of segments."""

    format: MatrixFormat
    segments: list[QuantSegment]

    @property
    def num_matrices(self) -> int:
        return len(self.segments[0].qweight)

    def segment_of(self, output: int) -> QuantSegment:
        return next(segment for segment in self.segments if output < segment.stop)


@cache  # A model's thousands of experts have only a few formats among them.
def matrix_bytes(matrix_format: MatrixFormat) -> int:
    return sum(
        _aligned_bytes(shape)
        for *_, shapes in _segment_shapes(matrix_format)
        for shape in shapes
        if shape
    )


def view_matrix(matrix_format: MatrixFormat, memory: Tensor, offset: int) -> PackedMatrices:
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
        segments.append(QuantSegment(start, stop, spec, qweight, *others))
    return PackedMatrices(matrix_format, segments)


def stack(matrices: Sequence[PackedMatrices]) -> PackedMatrices:
    """View matrices as one stack. They were allocated in order, so they are evenly spaced."""
    strides = {_byte_offset(b) - _byte_offset(a) for a, b in pairwise(matrices)}
    if len({each.format for each in matrices}) > 1 or len(strides) > 1:
        raise CheckpointError(
            "The experts of one layer are stored in different formats.",
            "Only the CPU's kernels can mix them.",
        )
    stride = strides.pop() if strides else 0

    def as_stack(x: Tensor) -> Tensor:
        return x.as_strided((len(matrices), *x.shape[1:]), (stride // x.itemsize, *x.stride()[1:]))

    segments = [
        segment._with_tensors([None if x is None else as_stack(x) for x in segment.tensors])
        for segment in matrices[0].segments
    ]
    return PackedMatrices(matrices[0].format, segments)


def _decode_float(codes: Tensor, exponent_bits: int, mantissa_bits: int) -> Tensor:
    """The values of small floats, such as e4m3 or E2M1, whose codes are given as floats."""
    implicit_one, sign_bit = 2**mantissa_bits, 2 ** (exponent_bits + mantissa_bits)
    sign, exponent = codes // sign_bit, codes % sign_bit // implicit_one
    mantissa = codes % implicit_one
    significand = torch.where(exponent > 0, mantissa + implicit_one, mantissa)
    bias = 2 ** (exponent_bits - 1) - 1
    scale = (exponent.clamp(min=1) - bias - mantissa_bits).exp2()
    values: Tensor = (1 - 2 * sign) * significand * scale
    return values


def _byte_offset(matrix: PackedMatrices) -> int:
    qweight = matrix.segments[0].qweight
    return int(qweight.storage_offset()) * qweight.itemsize


def _aligned_bytes(shape: _Shape) -> int:
    sizes, dtype = shape
    return round_up(math.prod(sizes) * dtype.itemsize, _ALIGNMENT)


def _segment_shapes(
    matrix_format: MatrixFormat,
) -> Iterator[tuple[int, int, QuantSpec | None, list[_Shape | None]]]:
    """Yield each segment's range of outputs, its quantization, and its tensors' shapes."""
    inputs = matrix_format.in_features
    start = 0
    for stop, stored_spec in matrix_format.segments or [(matrix_format.out_features, None)]:
        spec = stored_spec or online_quant_spec(matrix_format.weight_format, inputs)
        outputs = stop - start
        shapes: list[_Shape | None]
        if spec is None:
            shapes = [((outputs, inputs), TORCH_DTYPES[matrix_format.weight_format])]
        else:
            rows = round_up(inputs, QUANT_BLOCK) // 2 if spec.bits == 4 else inputs
            num_groups = ceil_div(inputs, spec.group_size)
            scales_per_group = ceil_div(outputs, PANEL) if spec.panel_scales else outputs
            scale_dtype = torch.uint8 if spec.is_fp4 else TORCH_DTYPES[spec.scale_dtype]
            shapes = [
                ((rows, outputs), torch.int8 if spec.qtype == "int8" else torch.uint8),
                ((num_groups, scales_per_group), scale_dtype),
                ((num_groups, outputs), torch.int8) if spec.has_zeros else None,
                ((inputs,), torch.int32) if spec.act_order else None,
                ((outputs,), torch.float32) if spec.qtype == "nvfp4" else None,
            ]
        yield start, stop, spec, shapes
        start = stop
