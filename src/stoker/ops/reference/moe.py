"""MoE routing, the expert MLPs and batched matmul in plain torch."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stoker.ops.interface.moe import MoEOps, RoutingConfig
from stoker.ops.reference import storage
from stoker.ops.reference.matmul import ReferenceMatrices
from stoker.ops.reference.storage import PackedMatrices

# Up to this many (token, expert) pairs, each pair's weights are gathered. For more, that copy costs
# too much, and the pairs are sorted by expert instead.
MAX_GATHERED_PAIRS = 32


class ReferenceMoE(ReferenceMatrices, MoEOps):
    """The MoE operations in plain torch."""

    def stack_matrices(self, matrices: Sequence[PackedMatrices]) -> PackedMatrices:
        return storage.stack(matrices)

    def select_experts(
        self, logits: Tensor, bias: Tensor | None, routing: RoutingConfig
    ) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid() if routing.use_sigmoid else logits.softmax(1)
        selection_scores = scores if bias is None else scores + bias
        if routing.num_expert_groups > 1:
            groups = selection_scores.view(len(selection_scores), routing.num_expert_groups, -1)
            kept = groups.topk(2).values.sum(2).topk(routing.topk_groups).indices
            masked = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter(1, kept, False)
            selection_scores = groups.masked_fill(masked[..., None], -math.inf).flatten(1)
        topk_ids = selection_scores.topk(routing.top_k).indices
        topk_weights = scores.gather(1, topk_ids)
        if routing.renormalize:
            topk_weights = topk_weights / (topk_weights.sum(1, keepdim=True) + 1e-20)
        return topk_ids.int(), topk_weights * routing.routed_scaling_factor

    def fused_moe(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: PackedMatrices,
        down: PackedMatrices,
        first_expert: int = 0,
    ) -> Tensor:
        def mlp(rows: Tensor, selection: Tensor | slice) -> Tensor:
            gate, up = self._batched_matmul(rows, gate_up, selection).chunk(2, dim=2)
            return self._batched_matmul(torch.nn.functional.silu(gate) * up, down, selection)

        out = self._apply_experts(mlp, x, topk_ids, down, first_expert)
        return (out * topk_weights[..., None]).sum(1)

    def grouped_linear(
        self, x: Tensor, topk_ids: Tensor, experts: PackedMatrices, first_expert: int = 0
    ) -> Tensor:
        def linear(rows: Tensor, selection: Tensor | slice) -> Tensor:
            return self._batched_matmul(rows, experts, selection)

        inputs = x.reshape(-1, experts.format.in_features)
        return self._apply_experts(linear, inputs, topk_ids, experts, first_expert).flatten(1)

    def bmm(self, x: Tensor, heads: PackedMatrices) -> Tensor:
        parts = x.unflatten(1, (heads.num_matrices, -1))[..., : heads.format.in_features]
        return self._batched_matmul(parts.transpose(0, 1), heads).transpose(0, 1).flatten(1)

    def _apply_experts(
        self,
        expert_function: Callable[[Tensor, Tensor | slice], Tensor],
        x: Tensor,
        topk_ids: Tensor,
        last_stack: PackedMatrices,
        first_expert: int,
    ) -> Tensor:
        """Return the output of each token's experts, as [tokens, top_k, outputs of `last_stack`].

        `x` has a row for each token, or for each (token, expert) pair. `expert_function(rows,
        selection)` runs the i-th selected expert on `rows[i]`.
        """
        local_ids = topk_ids.flatten() - first_expert
        pairs_per_row = len(local_ids) // len(x)
        is_local = (local_ids >= 0) & (local_ids < last_stack.num_matrices)
        if len(local_ids) <= MAX_GATHERED_PAIRS:
            safe_ids = local_ids.masked_fill(~is_local, 0)
            out = expert_function(x.repeat_interleave(pairs_per_row, 0)[:, None], safe_ids)[:, 0]
        else:
            out = x.new_empty(len(local_ids), last_stack.format.out_features)
            host_ids = self.device.download(local_ids).wait()
            expert_ids, counts = host_ids.unique(return_counts=True)
            pairs_by_expert = self.device.upload(host_ids.argsort(stable=True)).split_with_sizes(
                counts.tolist()
            )
            for expert, pairs in zip(expert_ids.tolist(), pairs_by_expert, strict=True):
                if 0 <= expert < last_stack.num_matrices:
                    rows = x[pairs // pairs_per_row][None]
                    out[pairs] = expert_function(rows, slice(expert, expert + 1))[0]
        return out.masked_fill(~is_local[:, None], 0).view(*topk_ids.shape, -1)
