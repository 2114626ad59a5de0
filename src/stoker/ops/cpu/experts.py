"""MoE routing, the fused expert MLPs and batched matmul on the C++ kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, float_ptr, int_ptr, matrix_view, require
from stoker.ops.interface.experts import ExpertOps, Routing


class _Stack(NamedTuple):
    """A native stack of matrices, with its shape for checking arguments."""

    native: _kernels.MatrixStack
    size: int
    outputs: int
    inputs: int


class CpuExperts(CpuBase, ExpertOps):
    """The MoE operations on the C++ kernels."""

    def stack(self, matrices: Sequence[_kernels.PackedMatrix]) -> _Stack:
        shapes = {(matrix.outputs, matrix.inputs) for matrix in matrices}
        require(len(shapes) == 1, "matrices of different shapes")
        return _Stack(_kernels.MatrixStack(matrices), len(matrices), *shapes.pop())

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        rows, num_experts = logits.shape
        num_eligible = num_experts // routing.groups * routing.kept_groups
        require(routing.chosen <= num_eligible <= num_experts, "a top-k of more experts than exist")
        topk_ids = self._buffers.new(rows, routing.chosen).view(torch.int32)
        topk_weights = self._buffers.new(rows, routing.chosen)
        self._dispatcher.select_experts(
            matrix_view(logits),
            0 if bias is None else float_ptr(bias),
            _kernels.RoutingConfig(*routing),
            int_ptr(topk_ids),
            matrix_view(topk_weights),
        )
        return topk_ids, topk_weights

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: _Stack,
        down: _Stack,
        lowest: int = 0,
    ) -> Tensor:
        fits = x.shape == (len(chosen), gate_up.inputs) and gate_up.outputs == 2 * down.inputs
        require(fits and chosen.shape == weights.shape, "rows that do not fit the experts")
        out = self._buffers.new(len(x), down.outputs)
        self._dispatcher.fused_moe(
            matrix_view(x),
            int_ptr(chosen),
            matrix_view(weights),
            gate_up.native,
            down.native,
            lowest,
            matrix_view(out),
        )
        return out

    def by_head(self, x: Tensor, heads: _Stack) -> Tensor:
        head_dim, remainder = divmod(x.shape[1], heads.size)
        require(head_dim >= heads.inputs and remainder == 0, "rows that do not fit the heads")
        out = self._buffers.new(len(x), heads.size * heads.outputs)
        self._dispatcher.bmm(matrix_view(x), heads.native, matrix_view(out))
        return out
