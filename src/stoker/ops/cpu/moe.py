"""MoE routing, the fused expert MLPs and grouped and batched matmuls on the C++ kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, float_ptr, int_ptr, matrix_view, require
from stoker.ops.interface.moe import MoEOps, RoutingConfig


class _Stack(NamedTuple):
    """A native stack of matrices, with its shape for checking arguments."""

    native: _kernels.MatrixStack
    size: int
    outputs: int
    inputs: int


class CpuMoE(CpuBase, MoEOps):
    """The MoE operations on the C++ kernels."""

    def stack_matrices(self, matrices: Sequence[_kernels.PackedMatrix]) -> _Stack:
        shapes = {(matrix.outputs, matrix.inputs) for matrix in matrices}
        require(len(shapes) == 1, "matrices of different shapes")
        return _Stack(_kernels.MatrixStack(matrices), len(matrices), *shapes.pop())

    def select_experts(
        self, logits: Tensor, bias: Tensor | None, routing: RoutingConfig
    ) -> tuple[Tensor, Tensor]:
        rows, num_experts = logits.shape
        num_eligible = num_experts // routing.num_expert_groups * routing.topk_groups
        require(routing.top_k <= num_eligible <= num_experts, "a top-k of more experts than exist")
        topk_ids = self._buffers.new(rows, routing.top_k).view(torch.int32)
        topk_weights = self._buffers.new(rows, routing.top_k)
        self._dispatcher.select_experts(
            matrix_view(logits),
            0 if bias is None else float_ptr(bias),
            _kernels.RoutingConfig(*routing),
            int_ptr(topk_ids),
            matrix_view(topk_weights),
        )
        return topk_ids, topk_weights

    def fused_moe(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: _Stack,
        down: _Stack,
        first_expert: int = 0,
    ) -> Tensor:
        fits = x.shape == (len(topk_ids), gate_up.inputs) and gate_up.outputs == 2 * down.inputs
        require(fits and topk_ids.shape == topk_weights.shape, "rows that do not fit the experts")
        out = self._buffers.new(len(x), down.outputs)
        self._dispatcher.fused_moe(
            matrix_view(x),
            int_ptr(topk_ids),
            matrix_view(topk_weights),
            gate_up.native,
            down.native,
            first_expert,
            matrix_view(out),
        )
        return out

    def grouped_linear(
        self, x: Tensor, topk_ids: Tensor, experts: _Stack, first_expert: int = 0
    ) -> Tensor:
        rows, top_k = topk_ids.shape
        fits = x.shape in ((rows, experts.inputs), (rows, top_k * experts.inputs))
        require(fits, "rows that do not fit the experts")
        out = self._buffers.new(rows, top_k * experts.outputs)
        self._dispatcher.grouped_linear(
            matrix_view(x), int_ptr(topk_ids), top_k, experts.native, first_expert, matrix_view(out)
        )
        return out

    def bmm(self, x: Tensor, heads: _Stack) -> Tensor:
        head_dim, remainder = divmod(x.shape[1], heads.size)
        require(head_dim >= heads.inputs and remainder == 0, "rows that do not fit the heads")
        out = self._buffers.new(len(x), heads.size * heads.outputs)
        self._dispatcher.bmm(matrix_view(x), heads.native, matrix_view(out))
        return out
