"""Products in which rows differ in the matrices that they take."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, floats, ints, require, view
from stoker.ops.interface.experts import ExpertOps, Routing


class _Stack(NamedTuple):
    native: _kernels.Stack
    size: int
    outputs: int
    inputs: int


class CpuExperts(CpuBase, ExpertOps):
    def stack(self, matrices: Sequence[_kernels.Matrix]) -> _Stack:
        shapes = {(matrix.outputs, matrix.inputs) for matrix in matrices}
        require(len(shapes) == 1, "matrices of different shapes")
        return _Stack(_kernels.Stack(matrices), len(matrices), *shapes.pop())

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        rows, count = logits.shape
        open_experts = count // routing.groups * routing.kept_groups
        require(routing.chosen <= open_experts <= count, "more choices than experts")
        chosen = self._buffers.new(rows, routing.chosen).view(torch.int32)
        weights, sway = self._buffers.new(*chosen.shape), 0 if bias is None else floats(bias)
        native = _kernels.Routing(*routing)
        self._device.route(view(logits), sway, native, ints(chosen), view(weights))
        return chosen, weights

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
        self._device.experts(
            view(x), ints(chosen), view(weights), gate_up.native, down.native, lowest, view(out)
        )
        return out

    def by_head(self, x: Tensor, heads: _Stack) -> Tensor:
        head_dim, left = divmod(x.shape[1], heads.size)
        require(head_dim >= heads.inputs and not left, "rows that do not fit the heads")
        out = self._buffers.new(len(x), heads.size * heads.outputs)
        self._device.by_head(view(x), heads.native, view(out))
        return out
