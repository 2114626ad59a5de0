"""MoE routing, the expert MLPs and batched matmul in plain torch."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.ops.interface.experts import ExpertOps, Routing
from stoker.ops.reference import storage
from stoker.ops.reference.matrices import ReferenceMatrices
from stoker.ops.reference.storage import Matrices

# Up to this many (token, expert) pairs, each pair's weights are gathered. For more, that copy costs
# too much, and the pairs are sorted by expert instead.
MAX_GATHERED_PAIRS = 32


class ReferenceExperts(ReferenceMatrices, ExpertOps):
    """The MoE operations in plain torch."""

    def stack(self, matrices: Sequence[Matrices]) -> Matrices:
        return storage.stack(matrices)

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
        selection_scores = scores if bias is None else scores + bias
        if routing.groups > 1:
            groups = selection_scores.view(len(selection_scores), routing.groups, -1)
            kept = groups.topk(2).values.sum(2).topk(routing.kept_groups).indices
            masked = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, kept, False)
            selection_scores = groups.masked_fill(masked[..., None], -math.inf).flatten(1)
        topk_ids = selection_scores.topk(routing.chosen).indices
        topk_weights = scores.gather(1, topk_ids)
        if routing.normalise:
            topk_weights = topk_weights / (topk_weights.sum(1, keepdim=True) + 1e-20)
        return topk_ids.int(), topk_weights * routing.scale

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Matrices,
        down: Matrices,
        lowest: int = 0,
    ) -> Tensor:
        def mlp(rows: Tensor, selection: Tensor | slice) -> Tensor:
            gate, up = self._batched_matmul(rows, gate_up, selection).chunk(2, dim=2)
            return self._batched_matmul(torch.nn.functional.silu(gate) * up, down, selection)

        top_k = chosen.shape[1]
        local_ids = chosen.flatten() - lowest
        is_local = (local_ids >= 0) & (local_ids < down.size)
        if len(local_ids) <= MAX_GATHERED_PAIRS:
            safe_ids = local_ids.masked_fill(~is_local, 0)
            out = mlp(x.repeat_interleave(top_k, 0)[:, None], safe_ids)[:, 0]
        else:
            out = x.new_empty(len(local_ids), down.layout.outputs)
            host_ids = self.card.download(local_ids).wait()
            expert_ids, counts = host_ids.unique(return_counts=True)
            pairs_by_expert = self.card.upload(host_ids.argsort(stable=True)).split_with_sizes(
                counts.tolist()
            )
            for expert, pairs in zip(expert_ids.tolist(), pairs_by_expert, strict=True):
                if 0 <= expert < down.size:
                    out[pairs] = mlp(x[pairs // top_k][None], slice(expert, expert + 1))[0]
        out = out.masked_fill(~is_local[:, None], 0).view(*chosen.shape, -1)
        return (out * weights[..., None]).sum(1)

    def by_head(self, x: Tensor, heads: Matrices) -> Tensor:
        parts = x.unflatten(1, (heads.size, -1))[..., : heads.layout.inputs]
        return self._batched_matmul(parts.transpose(0, 1), heads).transpose(0, 1).flatten(1)
