"""Fused MoE and batched matmul on a GPU."""

import torch
from torch import Tensor

from stoker.ops.gpu.base import ELEMENTWISE_BLOCK, next_power_of_2, row_stride
from stoker.ops.gpu.kernels import moe as kernels
from stoker.ops.gpu.matmul import GpuMatmul, SortedPairs
from stoker.ops.gpu.rowwise import GpuRowwise
from stoker.ops.interface import RoutingConfig
from stoker.ops.reference.moe import ReferenceMoE
from stoker.ops.reference.storage import PackedMatrices


class GpuMoE(GpuMatmul, ReferenceMoE, GpuRowwise):
    """MoE as two grouped matmuls over token-expert pairs, which are sorted on the device."""

    def select_experts(
        self, logits: Tensor, bias: Tensor | None, routing: RoutingConfig
    ) -> tuple[Tensor, Tensor]:
        num_tokens, num_experts = logits.shape
        topk_ids = logits.new_empty(num_tokens, routing.top_k, dtype=torch.int32)
        topk_weights = torch.empty_like(topk_ids, dtype=torch.float32)
        self.launch(
            kernels.select_experts, (num_tokens,),
            logits, bias, topk_ids, topk_weights, row_stride(logits),
            float(routing.routed_scaling_factor),
            NUM_EXPERTS=num_experts, TOP_K=routing.top_k,
            RENORMALIZE=routing.renormalize, USE_SIGMOID=routing.use_sigmoid,
            NUM_GROUPS=routing.num_expert_groups, TOPK_GROUPS=routing.topk_groups,
            BLOCK_E=next_power_of_2(num_experts), num_warps=1,
        )  # fmt: skip
        return topk_ids, topk_weights

    def fused_moe(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: PackedMatrices,
        down: PackedMatrices,
        first_expert: int = 0,
    ) -> Tensor:
        num_tokens, top_k = topk_ids.shape
        num_experts = down.num_matrices
        pairs = self._sort_by_expert(topk_ids, first_expert, num_experts)
        gate, up = self._matmul(x, gate_up, pairs=pairs).chunk(2, dim=1)
        expert_outputs = self._matmul(self.activate(gate, "silu", up), down, pairs=pairs)
        out = expert_outputs.new_empty(num_tokens, down.format.out_features)
        self._launch_elementwise(
            kernels.moe_sum, *out.shape,
            expert_outputs, topk_ids, topk_weights, out, num_tokens, first_expert, num_experts,
            TOP_K=top_k,
        )  # fmt: skip
        return out

    def grouped_linear(
        self, x: Tensor, topk_ids: Tensor, experts: PackedMatrices, first_expert: int = 0
    ) -> Tensor:
        pairs = self._sort_by_expert(topk_ids.contiguous(), first_expert, experts.num_matrices)
        if x.shape[1] != experts.format.in_features:
            x = x.reshape(topk_ids.numel(), experts.format.in_features)
        return self._matmul(x, experts, pairs=pairs, zero_fill=True).view(len(topk_ids), -1)

    def bmm(self, x: Tensor, heads: PackedMatrices) -> Tensor:
        return self._matmul(x, heads)

    def _sort_by_expert(self, topk_ids: Tensor, first_expert: int, num_experts: int) -> SortedPairs:
        num_pairs = topk_ids.numel()
        pairs = SortedPairs(topk_ids.new_empty(num_pairs), topk_ids.new_empty(num_experts + 1))
        self.launch(
            kernels.sort_by_expert, (num_experts,),
            topk_ids, *pairs, num_pairs, first_expert, BLOCK=ELEMENTWISE_BLOCK,
        )  # fmt: skip
        return pairs
