"""Stands in for the functions with which transformers' recurrent layers go through a sequence.

Each has the arguments of the function that it replaces, and adds Stoker's operation to the graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from stoker.models.transformers.attention import head_columns, without_repeated_heads
from stoker.models.transformers.graph import CausalConv, LinearAttention
from stoker.models.transformers.symbolic import add_node, graph_of, lift, to_rows, token_columns
from stoker.ops.interface import LinearAttentionSpec

_L2_NORM_EPS = 1e-6


def causal_conv1d(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor:
    """Convolve [1, channels, tokens] with a weight of [channels, kernel size]."""
    graph = graph_of(hidden_states)
    channels, kernel_size = weight.shape
    x = hidden_states.transpose(1, 2)
    if kernel_size == 1:
        x = x * weight[:, 0]
    else:
        taps = functional.pad(weight.T[:, None], (0, 0, dilation - 1, 0)).flatten(0, 1)
        taps = taps[dilation - 1 :]
        operands = token_columns(lift(graph, x)), to_rows(lift(graph, taps)).columns[0]
        x = add_node(graph, CausalConv(width=channels, operands=operands), channels)
    if bias is not None:
        x = x + bias
    if activation is not None:
        x = ACT2FN[activation](x)
    return x.transpose(1, 2)


def mamba_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **kwargs: Any,
) -> Tensor:
    """Mamba's selective scan, in which each channel is a head. Tokens are the last dimension."""
    x, dt, B, C = (each.transpose(1, 2) for each in (hidden_states, dt, B, C))
    if delta_bias is not None:
        dt = dt + delta_bias
    if delta_softplus:
        dt = functional.softplus(dt)
    decay = torch.exp(dt[..., None] * A)
    out = _linear_attention(C[:, :, None], B[:, :, None], (x * dt)[..., None], decay)[..., 0]
    if D is not None:
        out = out + x * D
    out = out.transpose(1, 2)
    return out if z is None else out * functional.silu(z)


def mamba2_scan(
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **kwargs: Any,
) -> Tensor:
    """Mamba-2's scan over [1, tokens, heads, head size]."""
    if dt_bias is not None:
        dt = dt + dt_bias
    if dt_softplus:
        dt = functional.softplus(dt)
    dt = dt.clamp(*dt_limit)
    out = _linear_attention(C, B, hidden_states * dt[..., None], torch.exp(dt * A))
    return out if D is None else out + hidden_states * D[..., None]


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """The gated delta rule. `g` is the log of the decay, for each head or each key channel."""
    if use_qk_l2norm_in_kernel:
        query, key = (
            each * torch.rsqrt(each.square().sum(-1, keepdim=True) + _L2_NORM_EPS)
            for each in (query, key)
        )
    return _linear_attention(query * query.shape[-1] ** -0.5, key, value, g.exp(), beta), None


def _linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None = None
) -> Tensor:
    graph = graph_of(value)
    num_heads, head_v_dim = value.shape[2:]
    q, k = without_repeated_heads(head_columns(query, num_heads), head_columns(key, num_heads))
    per_head = [value, decay] if beta is None else [value, decay, beta]
    node = LinearAttention(
        width=num_heads * head_v_dim,
        operands=(
            q.reshape(-1),
            k.reshape(-1),
            *(token_columns(lift(graph, each)) for each in per_head),
        ),
        spec=LinearAttentionSpec(len(k), num_heads, k.shape[1], head_v_dim),
    )
    return add_node(graph, node, num_heads, head_v_dim)


# By the name that the function has in a modeling file of transformers.
RECURRENT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": causal_conv1d,
    "mamba_selective_scan": mamba_scan,
    "mamba2_chunk_scan": mamba2_scan,
    "torch_chunk_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": delta_rule,
}
