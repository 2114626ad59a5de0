"""Products in which rows differ in the matrices that they take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.ops.interface.experts import ExpertOps, Routing
from stoker.ops.interface.matrices import Matrix, MatrixOps
from stoker.ops.reference.base import ReferenceBase


class ReferenceExperts(ReferenceBase, MatrixOps, ExpertOps):
    def stack(self, matrices: Sequence[Matrix]) -> list[Matrix]:
        return list(matrices)

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        ranks = scores if bias is None else scores + bias
        if routing.groups > 1:
            groups = ranks.view(len(ranks), routing.groups, -1)
            kept = groups.topk(2).values.sum(2).topk(routing.kept_groups).indices
            closed = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, kept, False)
            ranks = groups.masked_fill(closed[..., None], -math.inf).flatten(1)
        chosen = ranks.topk(routing.chosen).indices
        weights = scores.gather(1, chosen)
        if routing.normalise:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return chosen.int(), weights * routing.scale

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: list[Matrix],
        down: list[Matrix],
        lowest: int = 0,
    ) -> Tensor:
        out = torch.zeros_like(x)
        chosen = chosen - lowest
        for expert in sorted(set(chosen.flatten().tolist()) & set(range(len(down)))):
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            gate, up = self.linear(x[rows], gate_up[expert]).chunk(2, dim=1)
            result = self.linear(torch.nn.functional.silu(gate) * up, down[expert])
            out[rows] += result * weights[rows, places, None]
        return out

    def by_head(self, x: Tensor, heads: list[Matrix]) -> Tensor:
        parts = zip(x.chunk(len(heads), dim=1), heads, strict=True)
        return torch.cat([self.linear(part[:, : m.shape[1]], m) for part, m in parts], dim=1)
