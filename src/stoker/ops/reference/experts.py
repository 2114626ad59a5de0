"""Products in which rows differ in the matrices that they take."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.ops.interface.experts import ExpertOps, Routing
from stoker.ops.reference import storage
from stoker.ops.reference.matrices import ReferenceMatrices
from stoker.ops.reference.storage import Matrices

GATHERED_PAIRS = 32  # Of a row and an expert. For more, copying each pair's weights costs too much.


class ReferenceExperts(ReferenceMatrices, ExpertOps):
    def stack(self, matrices: Sequence[Matrices]) -> Matrices:
        return storage.stack(matrices)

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
        gate_up: Matrices,
        down: Matrices,
        lowest: int = 0,
    ) -> Tensor:
        def mlp(rows: Tensor, which: Tensor | slice) -> Tensor:
            gate, up = self._products(rows, gate_up, which).chunk(2, dim=2)
            return self._products(torch.nn.functional.silu(gate) * up, down, which)

        each, experts = chosen.shape[1], chosen.flatten() - lowest
        held = (experts >= 0) & (experts < down.size)
        if len(experts) <= GATHERED_PAIRS:
            out = mlp(x.repeat_interleave(each, 0)[:, None], experts * held)[:, 0]
        else:
            out = x.new_empty(len(experts), down.layout.outputs)
            known = self.card.download(experts).wait()
            names, counts = known.unique(return_counts=True)
            runs = self.card.upload(known.argsort(stable=True)).split_with_sizes(counts.tolist())
            for expert, pairs in zip(names.tolist(), runs, strict=True):
                if 0 <= expert < down.size:
                    out[pairs] = mlp(x[pairs // each][None], slice(expert, expert + 1))[0]
        out = out.masked_fill(~held[:, None], 0).view(*chosen.shape, -1)
        return (out * weights[..., None]).sum(1)

    def by_head(self, x: Tensor, heads: Matrices) -> Tensor:
        parts = x.unflatten(1, (heads.size, -1))[..., : heads.layout.inputs]
        return self._products(parts.transpose(0, 1), heads).transpose(0, 1).flatten(1)
