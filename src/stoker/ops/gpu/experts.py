"""Products in which rows differ in the matrices that they take."""

import torch
from torch import Tensor

from stoker.ops.gpu.base import TILE, covering, stride
from stoker.ops.gpu.kernels import routing as kernels
from stoker.ops.gpu.layers import GpuLayers
from stoker.ops.gpu.matrices import GpuMatrices, Sorted
from stoker.ops.interface import Routing
from stoker.ops.reference.experts import ReferenceExperts
from stoker.ops.reference.storage import Matrices


class GpuExperts(GpuMatrices, ReferenceExperts, GpuLayers):
    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        rows, count = logits.shape
        chosen = logits.new_empty(rows, routing.chosen, dtype=torch.int32)
        weights = torch.empty_like(chosen, dtype=torch.float32)
        self.launch(
            kernels.route, (rows,), logits, bias, chosen, weights, stride(logits),
            float(routing.scale), COUNT=count, CHOSEN=routing.chosen, NORMALISE=routing.normalise,
            SIGMOID=routing.sigmoid, GROUPS=routing.groups, KEPT=routing.kept_groups,
            WIDE=covering(count), num_warps=1,
        )  # fmt: skip
        return chosen, weights

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Matrices,
        down: Matrices,
        lowest: int = 0,
    ) -> Tensor:
        (rows, each), size = chosen.shape, down.size
        by = Sorted(chosen.new_empty(rows * each), chosen.new_empty(size + 1))
        self.launch(kernels.sort_pairs, (size,), chosen, *by, rows * each, lowest, WIDE=TILE)
        gate, up = self._multiply(x, gate_up, by=by).chunk(2, dim=1)
        parts = self._multiply(self.activate(gate, "silu", up), down, by=by)
        out = parts.new_empty(rows, down.layout.outputs)
        self._by_tiles(
            kernels.combine,
            *out.shape,
            parts,
            chosen,
            weights,
            out,
            rows,
            lowest,
            size,
            CHOSEN=each,
        )
        return out

    def by_head(self, x: Tensor, heads: Matrices) -> Tensor:
        return self._multiply(x, heads)
