"""Adds MoE experts to the graph, where a model calls transformers' experts interface."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate

from stoker.models.transformers.graph import (
    Combine,
    Dispatch,
    ExpertsBias,
    ExpertsOutput,
    FusedExperts,
    Graph,
    GroupedLinear,
    Node,
)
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
    own_routing = top_k_index, top_k_weights
    if graph.ep_rank is not None:
        hidden_states, top_k_index, top_k_weights = _dispatch(graph, hidden_states, *own_routing)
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
        total = add_node(graph, fused, hidden_size)[0]
        return total if graph.ep_rank is None else _pass_through(graph, Combine, total)

    expert_ids = top_k_index.reshape(-1)
    sum_over_ranks = ExpertsOutput if graph.ep_rank is None else Combine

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
        bias: Tensor = getattr(module, f"{name}_bias")[expert_ids]
        if name != "down_proj":
            return result + bias
        # The ranks sum this result, so only the first adds the bias. All declare it.
        return result + (bias - bias if graph.ep_rank else _pass_through(graph, ExpertsBias, bias))

    if module.has_gate:
        parts = {"gate_proj": intermediate_size, "up_proj": intermediate_size}
        activated = module._apply_gate(project(hidden_states, "gate_up_proj", parts))
    else:
        activated = module.act_fn(project(hidden_states, "up_proj", {"up_proj": intermediate_size}))
    outputs = project(activated, "down_proj", {"down_proj": hidden_size})
    has_norm = getattr(module, "has_post_expert_norm", False)
    if has_norm:
        outputs = _pass_through(graph, sum_over_ranks, outputs)
        top_k_index, top_k_weights = own_routing
        outputs = module._apply_post_expert_norm(outputs, top_k_index.reshape(-1))
    weighted = outputs.view(NUM_TOKENS, top_k, -1) * top_k_weights[..., None]
    total = reduce(torch.add, weighted.unbind(1))  # Faster than a sum over many short groups.
    return total if has_norm else _pass_through(graph, sum_over_ranks, total)


def _pass_through(graph: Graph, kind: type[Node], values: Tensor) -> Tensor:
    """Add a node whose result has the shape of its one operand."""
    columns = token_columns(lift(graph, values.reshape(NUM_TOKENS, -1)))
    node = kind(width=len(columns), operands=(columns,))
    return add_node(graph, node, node.width).view(values.shape)


def _dispatch(graph: Graph, *tensors: Tensor) -> list[Tensor]:
    """The same tensors for all replicas' tokens. They are gathered in one collective."""
    rows = [lift(graph, each).reshape(NUM_TOKENS, -1).float() for each in tensors]
    gathered = _pass_through(graph, Dispatch, torch.cat(rows, 1))
    parts = gathered.split([each.shape[1] for each in rows], 1)
    return [
        part.reshape(each.shape).to(each.dtype) for part, each in zip(parts, tensors, strict=True)
    ]


def _is_plain_swiglu(module: Any) -> bool:
    return (
        module.has_gate
        and not module.has_bias
        and not getattr(module, "has_post_expert_norm", False)
        and type(module)._apply_gate is _default_apply_gate
        and type(module.act_fn) in (SiLUActivation, torch.nn.SiLU)
    )
