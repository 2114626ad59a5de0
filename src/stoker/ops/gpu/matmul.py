"""Matmuls with weights on a GPU: cuBLAS where it applies, and otherwise the Triton kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from stoker.intmath import ceil_div
from stoker.ops.gpu.base import HOPPER, MAX_REGISTERS, GpuBase, next_power_of_2, row_stride
from stoker.ops.gpu.kernels import matmul as kernels
from stoker.ops.reference.base import TORCH
from stoker.ops.reference.matrices import ReferenceMatrices
from stoker.ops.reference.storage import Matrices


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


class SortedPairs(NamedTuple):
    """The indices of token-expert pairs, sorted by expert, and where each expert's begin."""

    indices: Tensor
    expert_offsets: Tensor


class GpuMatmul(GpuBase, ReferenceMatrices):
    """Unquantized weights go to cuBLAS, except in batch-invariant mode."""

    def linear(self, x: Tensor, weight: Matrices, bias: Tensor | None = None) -> Tensor:
        segment = weight.pieces[0]
        if segment.coding or len(weight.pieces) > 1 or self.invariant:
            return self._matmul(x, weight, bias)
        dtype = TORCH[weight.layout.dtype]
        bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(x.to(dtype), segment.levels[0], bias)

    def _matmul(
        self,
        x: Tensor,
        matrices: Matrices,
        bias: Tensor | None = None,
        pairs: SortedPairs | None = None,
    ) -> Tensor:
        """Multiplies by one matrix, by one for each head, or with `pairs` by each pair's expert."""
        in_features, out_features = matrices.layout.inputs, matrices.layout.outputs
        num_matrices = matrices.size
        x = x.to(TORCH[matrices.layout.dtype])
        if pairs:
            num_rows, num_heads = len(pairs.indices), 1
            # Popular experts get about twice the mean, and each may end in a partial tile.
            config = self._matmul_config(x.dtype, 2 * ceil_div(num_rows, num_matrices))
            num_m_tiles = min(num_rows, num_rows // config.BLOCK_M + num_matrices)
        else:
            num_rows, num_heads = len(x), num_matrices
            config = self._matmul_config(x.dtype, num_rows)
            num_m_tiles = ceil_div(num_rows, config.BLOCK_M)
        head_strides = (x.shape[1] // num_heads, out_features) if num_heads > 1 else (0, 0)
        out = x.new_empty(num_rows, num_heads * out_features)
        for segment in matrices.pieces:
            inputs, spec = x, segment.coding
            num_outputs = segment.last - segment.first
            if segment.order is not None and num_matrices == 1:
                # Permuting here does it once. In the kernel, every tile of outputs would.
                inputs = x.index_select(1, segment.order[0])
                segment = segment._replace(order=None)
            if spec and spec.levels == "fp8":
                segment = segment._replace(levels=self._fp8_view(segment.levels))
            batch_strides = [
                0 if tensor is None or num_matrices == 1 else tensor.stride(0)
                for tensor in segment.tensors
            ]
            self.launch(
                kernels.matmul, (num_m_tiles, ceil_div(num_outputs, config.BLOCK_N), num_heads),
                inputs, None if bias is None else bias[segment.first :], out[:, segment.first :],
                *(pairs or (None, None)), *segment.tensors, *batch_strides,
                num_rows, num_outputs, in_features, spec.span if spec else 0, num_matrices,
                row_stride(inputs), row_stride(out), *head_strides,
                BITS=spec.bits if spec else 0, OUTPUTS_PER_SCALE=segment.sharing,
                PAIRS_PER_TOKEN=num_rows // len(x),
                BLOCK_E=next_power_of_2(num_matrices + 1) if pairs else 0,
                maxnreg=MAX_REGISTERS, **config._asdict(),
            )  # fmt: skip
        return out

    def _matmul_config(self, dtype: torch.dtype, num_rows: int) -> MatmulConfig:
        if dtype == torch.float32:
            return _FLOAT32
        if self.invariant:  # Tiles of other heights use other instructions, which may round apart.
            return _MEDIUM_M
        if num_rows <= _SMALL_M.BLOCK_M:
            return _SMALL_M
        if num_rows <= 2 * _LARGE_M.BLOCK_M:
            return _MEDIUM_M
        return _LARGE_M if self.card.capability >= HOPPER else _LARGE_M_AMPERE

    def _to_pack(self, host: Tensor) -> Tensor:
        return self.card.upload(host)
