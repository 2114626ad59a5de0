"""Mixtures of experts, and the two ways of routing among them."""

from typing import Annotated, Literal

import torch
from msgspec import Meta
from torch import Tensor

from stoker.models.config import Count, DecoderConfig, Few, Width
from stoker.models.layers import GatedMLP, Linear, Matrices
from stoker.ops.interface import Routing
from stoker.weights.blueprint import Scope

Natural = Annotated[int, Meta(ge=0, le=4096)]


class Experts:
    """Ranks split each expert like an MLP, or with expert parallelism hold some of them whole."""

    def __init__(self, scope: Scope, hidden: int, width: int, count: int, routing: Routing) -> None:
        self.ops, self.routing, self.chance = scope.ops, routing, routing.chosen / count
        self.share, whole = scope.share, scope.share.place.layout.experts
        # Float32 where transformers routes in it. Rounding would flip choices.
        dtype: Literal["float32"] | None = "float32" if routing.sigmoid else None
        self.router = scope.matrix({"gate.weight": count}, hidden, precise=True, dtype=dtype)
        self.bias = scope.vector({"gate.e_score_correction_bias": count}) if dtype else None
        self.own = self.share.experts(count) if whole else range(count)
        every = [GatedMLP(scope / "experts" / i, hidden, width, whole=whole) for i in range(count)]
        for index, mlp in enumerate(every):
            mlp.gate_up.weight.ours = mlp.down.weight.ours = index in self.own
        each = every[self.own.start : self.own.stop]
        self.gate_up = Matrices(scope.ops, (mlp.gate_up.weight for mlp in each))
        self.down = Matrices(scope.ops, (mlp.down.weight for mlp in each))
        self.shared: GatedMLP | None = None  # For every token.
        self.shared_gate: Linear | None = None

    def __call__(self, x: Tensor) -> Tensor:
        ops, routed = self.ops, self.for_everyone(x) if self.share.everyone else self._routed(x)
        if self.shared is None:
            return routed
        shared = self.shared(x)
        if self.shared_gate:
            shared = ops.activate(self.shared_gate(x), "sigmoid", shared)
        return ops.add(routed, shared)

    def for_everyone(self, x: Tensor) -> Tensor:
        """In lockstep, this rank's experts serve the rows of every replica. It may have none."""
        share, (rows, width) = self.share, x.shape
        place, counts, team = share.place, share.round, share.place.layout.tensor
        assert share.everyone
        # The ranks of a replica have the same rows, so each sends only some.
        sent = x.new_zeros(-(-max(counts) // team), width)
        sent[: len(x[place.shard :: team])] = x[place.shard :: team]
        padded = share.everyone.gather(sent, width * place.layout.ranks, self.gate_up)
        replicas = padded.view(len(sent), len(counts), team, width).unbind(1)
        x = torch.cat([each.flatten(0, 1)[:n] for each, n in zip(replicas, counts, strict=True)])
        first = sum(counts[: place.replica])
        own = share.everyone.sum(self._routed(x), self.down)[first : first + rows]
        return torch.zeros_like(own) if place.shard else own  # The block adds up its ranks.

    def _routed(self, x: Tensor) -> Tensor:
        ops, bias = self.ops, self.bias.value if self.bias else None
        chosen, weights = ops.route(ops.linear(x, self.router.value), bias, self.routing)
        return ops.experts(x, chosen, weights, self.gate_up.stack, self.down.stack, self.own.start)


class SoftmaxConfig(DecoderConfig, kw_only=True):
    """Qwen's keys."""

    num_experts: Natural = 0
    num_experts_per_tok: Few = 8
    moe_intermediate_size: Width = 512
    shared_expert_intermediate_size: int | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError("num_experts_per_tok is above num_experts")

    def mlp(self, scope: Scope, layer: int) -> Experts | GatedMLP:
        hidden, count = self.hidden_size, self.num_experts
        skipped = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        if skipped or not count:
            return GatedMLP(scope, hidden, self.intermediate_size)
        routing = Routing(self.num_experts_per_tok, self.norm_topk_prob)
        experts = Experts(scope, hidden, self.moe_intermediate_size, count, routing)
        if width := self.shared_expert_intermediate_size:
            experts.shared = GatedMLP(scope / "shared_expert", hidden, width)
            experts.shared_gate = Linear(scope, {"shared_expert_gate": 1}, hidden, precise=True)
        return experts


class SigmoidConfig(DecoderConfig, kw_only=True):
    """DeepSeek's keys, which GLM shares."""

    n_routed_experts: Few
    num_local_experts: Few | None = None  # transformers' other name for it.
    num_experts_per_tok: Few
    moe_intermediate_size: Width
    n_shared_experts: Natural | None = 1
    n_group: Few = 1
    topk_group: Few = 1
    norm_topk_prob: bool | None = True
    routed_scaling_factor: float = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1
    first_k_dense_replace: Natural = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.n_routed_experts = self.num_local_experts or self.n_routed_experts
        size, left = divmod(self.n_routed_experts, self.n_group)
        if left or size < 2 or self.topk_group > self.n_group:
            raise ValueError("n_group and topk_group do not fit n_routed_experts")
        if self.num_experts_per_tok > size * self.topk_group:
            raise ValueError("num_experts_per_tok is above the experts in topk_group groups")

    def is_dense(self, layer: int) -> bool:
        return layer < self.first_k_dense_replace

    def mlp(self, scope: Scope, layer: int) -> Experts | GatedMLP:
        hidden, width = self.hidden_size, self.moe_intermediate_size
        if self.is_dense(layer):
            return GatedMLP(scope, hidden, self.intermediate_size)
        routing = Routing(
            self.num_experts_per_tok,
            bool(self.norm_topk_prob),
            sigmoid=True,
            groups=self.n_group,
            kept_groups=self.topk_group,
            scale=self.routed_scaling_factor,
        )
        experts = Experts(scope, hidden, width, self.n_routed_experts, routing)
        if self.n_shared_experts:
            width *= self.n_shared_experts
            experts.shared = GatedMLP(scope / "shared_experts", hidden, width)
        return experts

    @property
    def prediction_layer(self) -> str:
        """The tensors for multi-token prediction, which follow the last layer."""
        return rf"model\.layers\.{self.num_hidden_layers}\..*"
