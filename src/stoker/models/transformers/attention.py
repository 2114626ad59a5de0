"""Adds attention to the graph, where a model calls transformers' attention interface."""

import numpy as np
from torch import Tensor
from torch.nn import functional

from stoker.intmath import round_up
from stoker.models.transformers.graph import (
    Attention,
    Columns,
    Graph,
    Indexer,
    LatentAttention,
    Linear,
    Unsupported,
)
from stoker.models.transformers.symbolic import (
    NUM_TOKENS,
    Symbolic,
    add_node,
    graph_of,
    lift,
    to_rows,
    token_columns,
)
from stoker.ops.interface import KVSpec, MLASpec


def trace_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float,
    sliding_window: int | None,
    is_chunked: bool = False,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    topk_indices: Tensor | None = None,
) -> Tensor:
    """Attend over tensors of [1, heads, tokens, size], and return [1, tokens, heads, size]."""
    graph = graph_of(query, key, value)
    if any(each.shape[::2] != (1, NUM_TOKENS) for each in (query, key, value)):
        raise Unsupported("attends to other keys than those of the sequence's tokens")
    num_heads, v_dim = query.shape[1], value.shape[3]
    if not (sliding_window or softcap) and sinks is None:
        heads = (head_columns(each.transpose(1, 2), num_heads) for each in (query, key, value))
        if latent := _as_latent_attention(graph, *heads, scale=scale):
            if topk_indices is not None:
                latent.operands += (_indexer_columns(lift(graph, topk_indices)),)
            return add_node(graph, latent, num_heads, v_dim)
    if topk_indices is not None:
        raise Unsupported("has sparse attention, for which Stoker has a kernel only in plain MLA")

    # The kernels have one even size for keys and values. Zeros add nothing to a score.
    head_dim = round_up(max(query.shape[3], v_dim), 2)
    q, k, v = (
        head_columns(functional.pad(each, (0, head_dim - each.shape[3])).transpose(1, 2), num_heads)
        for each in (query, key, value)
    )
    k, v = without_repeated_heads(k, v)
    operands = [q.reshape(-1), k.reshape(-1), v.reshape(-1)]
    if sinks is not None:
        operands.append(to_rows(lift(graph, sinks.reshape(num_heads))).columns[0])
    node = Attention(
        width=num_heads * head_dim,
        operands=tuple(operands),
        spec=KVSpec(len(k), head_dim, sliding_window, is_chunked),
        scale=scale,
        softcap=softcap,
    )
    return add_node(graph, node, num_heads, head_dim)[..., :v_dim]


def head_columns(x: Tensor, num_heads: int) -> Columns:
    """The columns of [1, tokens, heads, size] as [num_heads, size]. Fewer heads are repeated."""
    if not isinstance(x, Symbolic) or num_heads % x.shape[2]:
        raise Unsupported("has heads that Stoker's kernels do not take")
    return token_columns(x).reshape(x.shape[2:]).repeat(num_heads // x.shape[2], axis=0)


def without_repeated_heads(*arrays: Columns) -> list[Columns]:
    """Keep one of each group of consecutive heads that are the same in all the arrays."""
    num_heads = len(arrays[0])
    group_size = max(
        size
        for size in range(1, num_heads + 1)
        if num_heads % size == 0
        and all(np.array_equal(each, each[::size].repeat(size, axis=0)) for each in arrays)
    )
    return [each[::group_size] for each in arrays]


def _indexer_columns(topk_indices: Symbolic) -> Columns:
    columns = token_columns(topk_indices)
    node = topk_indices.graph.node_of(int(columns[0]))
    if not (isinstance(node, Indexer) and np.array_equal(columns, node.columns)):
        raise Unsupported("attends to positions that no indexer has selected")
    return columns


def _as_latent_attention(
    graph: Graph, q: Columns, k: Columns, v: Columns, *, scale: float
) -> LatentAttention | None:
    """Recognize MLA, so that the cache holds one latent vector in place of every head.

    One matmul must give each head's key and value, and all keys must end in the same RoPE part.
    """
    num_heads, v_dim = v.shape
    up_projection = graph.node_of(int(v[0, 0]))
    if not isinstance(up_projection, Linear) or up_projection.width % num_heads:
        return None
    by_head = up_projection.columns.reshape(num_heads, -1)
    nope_dim = by_head.shape[1] - v_dim
    rope_key = k[0, nope_dim:]
    (latent,) = up_projection.operands
    is_mla = (
        0 < nope_dim < k.shape[1]
        and up_projection.bias_name is None
        and up_projection.rows_per_token == 1
        and np.array_equal(np.hstack([k[:, :nope_dim], v]), by_head)
        and (k[:, nope_dim:] == rope_key).all()
        and not any(size % 2 for size in (nope_dim, len(rope_key), len(latent)))
    )
    if not is_mla:
        return None
    return LatentAttention(
        width=num_heads * v_dim,
        operands=(q.reshape(-1), latent, rope_key),
        spec=MLASpec(len(latent), len(rope_key)),
        scale=scale,
        name=up_projection.name,
        num_heads=num_heads,
        nope_dim=nope_dim,
        v_dim=v_dim,
        local_heads=range(num_heads),
    )
