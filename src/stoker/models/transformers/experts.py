"""Adds MoE experts to the graph, where a model calls transformers' experts interface."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate

from stoker.models.transformers.graph import ExpertsBias, ExpertsOutput, FusedExperts, GroupedLinear
from stoker.models.transformers.symbolic import (
    NUM_TOKENS,
    SymbolicWeight,
    add_node,
    lift,
    token_columns,
)


def trace_experts(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The weighted sum of each token's experts. Each argument has a row for each token."""
    down: SymbolicWeight = module.down_proj
    graph = down.graph
    prefix = down.weight_name.removesuffix("down_proj")
    num_experts, hidden_size, intermediate_size = down.shape
    if module.is_transposed:
        hidden_size, intermediate_size = intermediate_size, hidden_size
    top_k = top_k_index.shape[1]
    x, ids, weights = (
        token_columns(lift(graph, each)) for each in (hidden_states, top_k_index, top_k_weights)
    )
    if _is_plain_swiglu(module) and len(x) == hidden_size:
        fused = FusedExperts(
            width=hidden_size,
            operands=(x, ids, weights),
            prefix=prefix,
            num_experts=num_experts,
            intermediate_size=intermediate_size,
        )
        return add_node(graph, fused, hidden_size)[0]

    expert_ids = top_k_index.reshape(-1)

    def mark(kind: type[ExpertsBias | ExpertsOutput], values: Tensor) -> Tensor:
        columns = token_columns(lift(graph, values.reshape(NUM_TOKENS, -1)))
        node = kind(width=len(columns), operands=(columns,))
        return add_node(graph, node, node.width).view(values.shape)

    def project(inputs: Tensor, name: str, out_features: dict[str, int]) -> Tensor:
        """One projection, with a row for each pair of a token and an expert."""
        node = GroupedLinear(
            width=top_k * sum(out_features.values()),
            operands=(token_columns(lift(graph, inputs.reshape(NUM_TOKENS, -1))), ids),
            prefix=prefix,
            num_experts=num_experts,
            out_features=out_features,
            in_features=inputs.shape[1],
        )
        result = add_node(graph, node, node.width).view(NUM_TOKENS * top_k, -1)
        if not module.has_bias:
            return result
        bias = getattr(module, f"{name}_bias")[expert_ids]
        return result + (mark(ExpertsBias, bias) if name == "down_proj" else bias)

    if module.has_gate:
        parts = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
        activated = module._apply_gate(project(hidden_states, "gate_up_proj", parts))
    else:
        activated = module.act_fn(project(hidden_states, "up_proj", {"up_proj": intermediate_size}))
    outputs = project(activated, "down_proj", {"down_proj": hidden_size})
    has_norm = getattr(module, "has_post_expert_norm", False)
    if has_norm:
        outputs = module._apply_post_expert_norm(mark(ExpertsOutput, outputs), expert_ids)
    weighted = outputs.view(NUM_TOKENS, top_k, -1) * top_k_weights[..., None]
    total = reduce(torch.add, weighted.unbind(1))  # Faster than a sum over many short groups.
    return total if has_norm else mark(ExpertsOutput, total)


def _is_plain_swiglu(module: Any) -> bool:
    return (
        module.has_gate
        and not module.has_bias
        and not getattr(module, "has_post_expert_norm", False)
        and type(module)._apply_gate is _default_apply_gate
        and type(module.act_fn) in (SiLUActivation, torch.nn.SiLU)
    )
