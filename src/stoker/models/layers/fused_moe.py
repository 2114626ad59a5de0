"""The mixture-of-experts (MoE) layer, and the config keys for softmax and sigmoid routing."""

from typing import Literal

import torch
from torch import Tensor

from stoker.models.config import Count, DecoderConfig, EvenSize, SmallCount, SmallCountOrZero
from stoker.models.layers.all2all import combine, dispatch
from stoker.models.layers.linear import GatedMLP, Linear, StackedLinear
from stoker.ops.interface import RoutingConfig
from stoker.weights.spec import ParamScope


class FusedMoE:
    """A router, its routed experts and any shared expert. The result is a partial sum.

    With tensor parallelism, each expert is sharded like an MLP. With expert parallelism, each rank
    holds some of the experts whole.
    """

    def __init__(
        self,
        scope: ParamScope,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        routing: RoutingConfig,
    ) -> None:
        self.ops = scope.ops
        self.parallel_state = scope.parallel_state
        self.routing = routing
        self.active_fraction = routing.top_k / num_experts
        # transformers runs a sigmoid router in float32. Rounding would change the chosen experts.
        self.router = scope.declare_matrix(
            {"gate.weight": num_experts},
            hidden_size,
            skip_quantization=True,
            dtype="float32" if routing.use_sigmoid else None,
        )
        self.e_score_correction_bias = (
            scope.declare_vector({"gate.e_score_correction_bias": num_experts})
            if routing.use_sigmoid
            else None
        )
        use_ep = self.parallel_state.rank_info.parallel_config.enable_expert_parallel
        self.local_expert_ids = (
            self.parallel_state.partition_experts(num_experts) if use_ep else range(num_experts)
        )
        experts = [
            GatedMLP(scope / "experts" / index, hidden_size, intermediate_size, disable_tp=use_ep)
            for index in range(num_experts)
        ]
        for index, expert in enumerate(experts):
            is_local = index in self.local_expert_ids
            expert.gate_up_proj.weight.is_local = is_local
            expert.down_proj.weight.is_local = is_local
        scope.withdraw_lora(
            linear.weight for each in experts for linear in (each.gate_up_proj, each.down_proj)
        )
        local = experts[self.local_expert_ids.start : self.local_expert_ids.stop]
        self.gate_up_proj = StackedLinear(self.ops, (each.gate_up_proj.weight for each in local))
        self.down_proj = StackedLinear(self.ops, (each.down_proj.weight for each in local))
        self.shared_expert: GatedMLP | None = None  # Runs on every token.
        self.shared_expert_gate: Linear | None = None

    def __call__(self, x: Tensor) -> Tensor:
        routed = self.run_across_dp(x) if self.parallel_state.ep_group else self._run_local(x)
        if self.shared_expert is None:
            return routed
        shared = self.shared_expert(x)
        if self.shared_expert_gate:
            shared = self.ops.activate(self.shared_expert_gate(x), "sigmoid", shared)
        return self.ops.add(routed, shared)

    def run_across_dp(self, x: Tensor) -> Tensor:
        """For DP with EP: gather every replica's tokens, run the local experts, and all-reduce.

        Returns the rows of this replica's tokens. In a dummy batch, `x` has none.
        """
        parallel = self.parallel_state
        routed = self._run_local(dispatch(parallel, x, self.gate_up_proj))
        result = combine(parallel, routed, self.down_proj)
        # The decoder layer all-reduces over the TP ranks, so only one of them may contribute.
        return result if parallel.rank_info.tp_rank == 0 else torch.zeros_like(result)

    def _run_local(self, x: Tensor) -> Tensor:
        ops = self.ops
        bias = self.e_score_correction_bias.value if self.e_score_correction_bias else None
        topk_ids, topk_weights = ops.select_experts(
            ops.linear(x, self.router.value), bias, self.routing
        )
        return ops.fused_moe(
            x,
            topk_ids,
            topk_weights,
            self.gate_up_proj.stack,
            self.down_proj.stack,
            self.local_expert_ids.start,
        )


class SoftmaxMoEConfig(DecoderConfig, kw_only=True):
    """The config keys for MoE layers with softmax routing, as in Qwen."""

    num_experts: SmallCountOrZero = 0
    num_experts_per_tok: SmallCount = 8
    moe_intermediate_size: EvenSize = 512
    shared_expert_intermediate_size: int | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is above num_experts")

    def is_dense(self, layer_index: int) -> bool:
        return (
            self.num_experts == 0
            or layer_index in (self.mlp_only_layers or ())
            or (layer_index + 1) % self.decoder_sparse_step != 0
        )

    def build_mlp(self, scope: ParamScope, layer_index: int) -> FusedMoE | GatedMLP:
        """Build a layer's MoE, or its dense MLP if it has no experts."""
        hidden_size = self.hidden_size
        if self.is_dense(layer_index):
            return GatedMLP(scope, hidden_size, self.intermediate_size)
        routing = RoutingConfig(self.num_experts_per_tok, self.norm_topk_prob)
        moe = FusedMoE(scope, hidden_size, self.moe_intermediate_size, self.num_experts, routing)
        if shared_size := self.shared_expert_intermediate_size:
            moe.shared_expert = GatedMLP(scope / "shared_expert", hidden_size, shared_size)
            moe.shared_expert_gate = Linear(
                scope, {"shared_expert_gate": 1}, hidden_size, skip_quantization=True
            )
        return moe


class SigmoidMoEConfig(DecoderConfig, kw_only=True):
    """The config keys for MoE layers with grouped sigmoid routing, as in DeepSeek and GLM."""

    n_routed_experts: SmallCount
    num_local_experts: SmallCount | None = None  # transformers' alias of n_routed_experts.
    num_experts_per_tok: SmallCount
    moe_intermediate_size: EvenSize
    n_shared_experts: SmallCountOrZero | None = 1
    n_group: SmallCount = 1
    topk_group: SmallCount = 1
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    first_k_dense_replace: SmallCountOrZero = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_routed_experts = self.num_local_experts or self.n_routed_experts
        experts_per_group, remainder = divmod(self.n_routed_experts, self.n_group)
        if remainder or experts_per_group < 2 or self.topk_group > self.n_group:
            raise ValueError("n_group and topk_group do not fit n_routed_experts")
        if self.num_experts_per_tok > experts_per_group * self.topk_group:
            raise ValueError("num_experts_per_tok is above the experts in topk_group groups")

    def is_dense(self, layer_index: int) -> bool:
        return layer_index < self.first_k_dense_replace

    def build_mlp(self, scope: ParamScope, layer_index: int) -> FusedMoE | GatedMLP:
        """Build a layer's MoE, or its dense MLP if it has no experts."""
        hidden_size = self.hidden_size
        if self.is_dense(layer_index):
            return GatedMLP(scope, hidden_size, self.intermediate_size)
        routing = RoutingConfig(
            self.num_experts_per_tok,
            bool(self.norm_topk_prob),
            use_sigmoid=True,
            num_expert_groups=self.n_group,
            topk_groups=self.topk_group,
            routed_scaling_factor=self.routed_scaling_factor,
        )
        expert_size = self.moe_intermediate_size
        moe = FusedMoE(scope, hidden_size, expert_size, self.n_routed_experts, routing)
        if self.n_shared_experts:
            shared_size = expert_size * self.n_shared_experts
            moe.shared_expert = GatedMLP(scope / "shared_experts", hidden_size, shared_size)
        return moe

    @property
    def mtp_pattern(self) -> str:
        """Matches the tensors of the multi-token prediction layer, which follows the last layer."""
        return rf"model\.layers\.{self.num_hidden_layers}\..*"
