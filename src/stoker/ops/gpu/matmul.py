"""Matmuls with weights on a GPU: cuBLAS where it applies, and otherwise the Triton kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from stoker.intmath import ceil_div
from stoker.ops.gpu.base import HOPPER, MAX_REGISTERS, GpuBase, next_power_of_2, row_stride
from stoker.ops.gpu.kernels import matmul as kernels
from stoker.ops.reference.base import TORCH_DTYPES
from stoker.ops.reference.matmul import ReferenceMatrices
from stoker.ops.reference.storage import PackedMatrices


class MatmulConfig(NamedTuple):
    """The matmul kernel's tile sizes and launch options."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    num_warps: int
    num_stages: int


_SMALL_M = MatmulConfig(16, 32, 128, 4, 4)
_MEDIUM_M = MatmulConfig(64, 64, 64, 4, 4)
_LARGE_M = MatmulConfig(128, 128, 64, 8, 3)
_LARGE_M_AMPERE = MatmulConfig(128, 64, 64, 8, 3)  # Before Hopper, operands take registers too.
_FLOAT32 = MatmulConfig(32, 64, 32, 4, 2)  # No tensor core keeps all of float32's bits.

# Each was the fastest of about nine candidates on an H100. They are for Hopper alone, since some
# need more shared memory than the 99 KiB of sm_120. The first two are by bits per weight.
_SMALL_M_QUANTIZED = {4: MatmulConfig(16, 64, 256, 4, 3), 8: MatmulConfig(16, 64, 128, 4, 4)}
_MEDIUM_M_QUANTIZED = {4: MatmulConfig(64, 64, 256, 4, 3), 8: MatmulConfig(64, 64, 128, 4, 4)}
_LARGE_M_QUANTIZED = MatmulConfig(128, 128, 64, 4, 4)
_LARGE_M_MOE = MatmulConfig(128, 256, 64, 8, 4)


class SortedPairs(NamedTuple):
    """The indices of token-expert pairs, sorted by expert, and where each expert's begin."""

    indices: Tensor
    expert_offsets: Tensor


class GpuMatmul(GpuBase, ReferenceMatrices):
    """Unquantized weights go to cuBLAS, except in batch-invariant mode."""

    def linear(self, x: Tensor, weight: PackedMatrices, bias: Tensor | None = None) -> Tensor:
        segment = weight.segments[0]
        if segment.spec or len(weight.segments) > 1 or self.batch_invariant:
            return self._matmul(x, weight, bias)
        dtype = TORCH_DTYPES[weight.format.dtype]
        bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(x.to(dtype), segment.qweight[0], bias)

    def _matmul(
        self,
        x: Tensor,
        matrices: PackedMatrices,
        bias: Tensor | None = None,
        pairs: SortedPairs | None = None,
        *,
        zero_fill: bool = False,
    ) -> Tensor:
        """Multiplies by one matrix, by one for each head, or with `pairs` by each pair's expert.

        The rows of pairs whose experts are not in the stack are undefined, unless `zero_fill`.
        """
        in_features, out_features = matrices.format.in_features, matrices.format.out_features
        num_matrices = matrices.num_matrices
        x = x.to(TORCH_DTYPES[matrices.format.dtype])
        if pairs:
            num_rows, num_heads = len(pairs.indices), 1
            # Popular experts get about twice the mean, and each may end in a partial tile.
            config = self._matmul_config(
                matrices, 2 * ceil_div(num_rows, num_matrices), is_moe=True
            )
            num_m_tiles = min(num_rows, num_rows // config.BLOCK_M + num_matrices)
        else:
            num_rows, num_heads = len(x), num_matrices
            config = self._matmul_config(matrices, num_rows, is_moe=False)
            num_m_tiles = ceil_div(num_rows, config.BLOCK_M)
        head_strides = (x.shape[1] // num_heads, out_features) if num_heads > 1 else (0, 0)
        allocate = x.new_zeros if zero_fill else x.new_empty
        out = allocate(num_rows, num_heads * out_features)
        for segment in matrices.segments:
            inputs, spec = x, segment.spec
            num_outputs = segment.stop - segment.start
            if segment.perm is not None and num_matrices == 1:
                # Permuting here does it once. In the kernel, every tile of outputs would.
                inputs = x.index_select(1, segment.perm[0])
                segment = segment._replace(perm=None)
            if spec and spec.qtype == "fp8":
                segment = segment._replace(qweight=self._fp8_view(segment.qweight))
            batch_strides = [
                0 if tensor is None or num_matrices == 1 else tensor.stride(0)
                for tensor in segment.tensors
            ]
            self.launch(
                kernels.matmul, (num_m_tiles, ceil_div(num_outputs, config.BLOCK_N), num_heads),
                inputs, None if bias is None else bias[segment.start :], out[:, segment.start :],
                *(pairs or (None, None)), *segment.tensors, *batch_strides,
                num_rows, num_outputs, in_features, spec.group_size if spec else 0, num_matrices,
                row_stride(inputs), row_stride(out), *head_strides,
                BITS=spec.bits if spec else 0, QTYPE=spec.qtype if spec else None,
                OUTPUTS_PER_SCALE=segment.outputs_per_scale, PAIRS_PER_TOKEN=num_rows // len(x),
                BLOCK_E=next_power_of_2(num_matrices + 1) if pairs else 0,
                maxnreg=MAX_REGISTERS, **config._asdict(),
            )  # fmt: skip
        return out

    def _matmul_config(
        self, matrices: PackedMatrices, num_rows: int, *, is_moe: bool
    ) -> MatmulConfig:
        """The tile for this many rows, or for MoE this many rows of one expert."""
        if matrices.format.dtype == "float32":
            return _FLOAT32
        if self.batch_invariant:  # Other tile heights use instructions that may round apart.
            return _MEDIUM_M
        is_hopper = self.device.compute_capability == HOPPER
        spec = matrices.segments[0].spec
        tuned_bits = spec.bits if spec and is_hopper else None
        if num_rows <= _SMALL_M.BLOCK_M:
            if tuned_bits is None:
                return _SMALL_M
            config = _SMALL_M_QUANTIZED[tuned_bits]
            num_programs = ceil_div(matrices.format.out_features, config.BLOCK_N)
            fills_gpu = is_moe or num_programs >= self.device.num_compute_units
            return config if fills_gpu else _SMALL_M
        if num_rows <= 2 * _LARGE_M.BLOCK_M:
            if spec and spec.is_fp4:  # Decoding it in int4's tile would spill registers.
                return _MEDIUM_M
            return _MEDIUM_M_QUANTIZED[tuned_bits] if tuned_bits else _MEDIUM_M
        if self.device.compute_capability < HOPPER:
            return _LARGE_M_AMPERE
        if tuned_bits:
            return _LARGE_M_QUANTIZED
        # Without Triton's vector loads and stores, the widest tile would spill registers.
        is_aligned = matrices.format.in_features % 16 == matrices.format.out_features % 16 == 0
        return _LARGE_M_MOE if is_moe and is_hopper and is_aligned else _LARGE_M

    def _to_packing_device(self, host: Tensor) -> Tensor:
        return self.device.upload(host)
