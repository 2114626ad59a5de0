"""Bounds the integers that a model computes, since a row program holds them as floats.

A small copy of the model has few ids and positions, so it would not show a float's rounding.
"""

import numpy as np
import torch

from stoker.models.transformers.graph import Graph, Literal, Node, RowOp, Unsupported
from stoker.models.transformers.symbolic import Symbolic, Value, to_rows
from stoker.ops.interface.program import Opcode

_LARGEST_EXACT = 2**24
_LARGEST_INPUT = 2**20  # Assumed of ids, positions and any other integer with no known bound.


def magnitude(value: Value) -> float:
    """An upper bound of the absolute values of an integer operand."""
    if not isinstance(value, Symbolic):
        return max(map(abs, torch.as_tensor(value).flatten().tolist()), default=0)
    if value.dtype is torch.bool:
        return 1
    graph = value.graph
    nodes = graph.nodes_of(*to_rows(value).columns)
    return max((_node_magnitude(graph, node) for node in nodes), default=0)


def limit_magnitude(result: Symbolic, bound: float) -> None:
    """Record the bound of a new result, or refuse it if a float may not hold that."""
    if bound > _LARGEST_EXACT:
        raise Unsupported(f"computes integers that may exceed {_LARGEST_EXACT:,}, as a hash does")
    graph = result.graph
    graph.magnitudes |= dict.fromkeys(graph.nodes_of(*to_rows(result).columns), bound)


def _node_magnitude(graph: Graph, node: Node) -> float:
    if isinstance(node, Literal):
        return float(np.abs(node.values).max())
    if isinstance(node, RowOp) and node.opcode is Opcode.TOPK:
        return node.group_size
    if isinstance(node, RowOp) and node.opcode in (Opcode.LESS, Opcode.EQUAL):
        return 1
    return graph.magnitudes.get(node, _LARGEST_INPUT)
