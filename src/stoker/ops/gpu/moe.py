"""Fused MoE and batched matmul on a GPU."""

import torch
from torch import Tensor

from stoker.ops.gpu.base import ELEMENTWISE_BLOCK, next_power_of_2, row_stride
from stoker.ops.gpu.kernels import moe as kernels
from stoker.ops.gpu.matmul import GpuMatmul, SortedPairs
from stoker.ops.gpu.rowwise import GpuRowwise
from stoker.ops.interface import Routing
from stoker.ops.reference.experts import ReferenceExperts
from stoker.ops.reference.storage import Matrices


class GpuMoE(GpuMatmul, ReferenceExperts, GpuRowwise):
    """MoE as two grouped matmuls over token-expert pairs, which are sorted on the device."""

    def route(self, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        num_tokens, num_experts = logits.shape
        topk_ids = logits.new_empty(num_tokens, routing.chosen, dtype=torch.int32)
        topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
        self.launch(
            kernels.select_experts, (num_tokens,),
            logits, bias, topk_ids, topk_weights, row_stride(logits), float(routing.scale),
            NUM_EXPERTS=num_experts, TOP_K=routing.chosen,
            RENORMALIZE=routing.normalise, USE_SIGMOID=routing.sigmoid,
            NUM_GROUPS=routing.groups, TOPK_GROUPS=routing.kept_groups,
            BLOCK_E=next_power_of_2(num_experts), num_warps=1,
        )  # fmt: skip
        return topk_ids, topk_weights

    def experts(
        self,
        x: Tensor,
        chosen: Tensor,
        weights: Tensor,
        gate_up: Matrices,
        down: Matrices,
        lowest: int = 0,
    ) -> Tensor:
        num_tokens, top_k = chosen.shape
        num_pairs, num_experts = num_tokens * top_k, down.size
        pairs = SortedPairs(chosen.new_empty(num_pairs), chosen.new_empty(num_experts + 1))
        self.launch(
            kernels.sort_by_expert, (num_experts,),
            chosen, *pairs, num_pairs, lowest, BLOCK=ELEMENTWISE_BLOCK,
        )  # fmt: skip
        gate, up = self._matmul(x, gate_up, pairs=pairs).chunk(2, dim=1)
        expert_outputs = self._matmul(self.activate(gate, "silu", up), down, pairs=pairs)
        out = expert_outputs.new_empty(num_tokens, down.layout.outputs)
        self._launch_elementwise(
            kernels.moe_sum, *out.shape,
            expert_outputs, chosen, weights, out, num_tokens, lowest, num_experts,
            TOP_K=top_k,
        )  # fmt: skip
        return out

    def by_head(self, x: Tensor, heads: Matrices) -> Tensor:
        return self._matmul(x, heads)
