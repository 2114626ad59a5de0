"""Operators that read or write by index. A symbolic index makes a lookup in a row program."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.models.transformers.graph import (
    Columns,
    Graph,
    Literal,
    Lookup,
    Node,
    Parameter,
    RowOp,
    Unsupported,
)
from stoker.models.transformers.symbolic import (
    MAX_TABLE_SIZE,
    Symbolic,
    Value,
    from_node,
    graph_of,
    implements,
    lift,
    to_rows,
)
from stoker.ops.interface.program import Opcode


@implements("gather")
def _gather(func: Any, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    source = lift(graph_of(x, index), x)
    if not isinstance(index, Symbolic):
        return source.with_entries(source.entries.gather(dim, index))
    index = index.movedim(dim, -1)
    table = source.movedim(dim, -1)[tuple(map(slice, index.shape[:-1]))]
    _note_lookup(index, table.shape[-1])
    return _take(table, index).movedim(-1, dim)


@implements("index_select")
def _index_select(func: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _index(func, x, [None] * (dim % x.ndim) + [index])


@implements("index")
def _index(func: Any, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    graph = graph_of(x, *indices)
    source = lift(graph, x)
    if not any(isinstance(index, Symbolic) for index in indices):
        return source.with_entries(torch.ops.aten.index(source.entries, indices))
    *skipped, index = indices
    if index is None or index.dtype is torch.bool or any(each is not None for each in skipped):
        raise Unsupported("selects a part of a tensor by the values in another")
    dim = len(skipped)
    table = source.movedim(dim, -1)
    _note_lookup(index, table.shape[-1])
    index = torch.where(index < 0, index + table.shape[-1], index)
    # The index is outermost, so that what one index selects lies in consecutive registers.
    taken = _take(table, index.reshape(-1, *[1] * table.ndim))
    taken = taken.reshape(index.shape + table.shape[:-1])
    return taken.movedim(list(range(index.ndim)), list(range(dim, dim + index.ndim)))


@implements("index_put")
def _index_put(
    func: Any, x: Symbolic, indices: Sequence[Any], values: Tensor, accumulate: bool = False
) -> Tensor:
    if not accumulate and not any(isinstance(index, Symbolic) for index in indices):
        return x.with_entries(func(x.entries, indices, lift(x.graph, values).entries))
    if accumulate or len(indices) > 1 or indices[0].dtype is not torch.bool or values.numel() > 1:
        raise Unsupported("writes to a part of a tensor that the values in another select")
    mask = indices[0]
    return torch.where(mask.view(*mask.shape, *[1] * (x.ndim - mask.ndim)), values, x)


@implements("scatter", "scatter_add")
def _scatter(func: Any, x: Tensor, dim: int, index: Tensor, source: Value) -> Tensor:
    if index.movedim(dim, -1).shape[:-1] != x.movedim(dim, -1).shape[:-1]:
        raise Unsupported("scatters into a part of a tensor")
    slots = torch.arange(x.shape[dim], dtype=torch.float32)
    result = x.movedim(dim, -1)
    for column, target in enumerate(index.movedim(dim, -1).split(1, dim=-1)):
        value = source
        if isinstance(source, Tensor):
            value = source.movedim(dim, -1)[..., column : column + 1]
        if "add" in func.__name__:
            value = result + value
        result = torch.where(target == slots, value, result)
    return result.movedim(-1, dim)


def _note_lookup(index: Tensor, table_size: int) -> None:
    assert isinstance(index, Symbolic)
    index.graph.lookups.append(Lookup(to_rows(index).columns[0], table_size))


def _multiply(graph: Graph, columns: Columns, factor: int) -> Columns:
    """Multiply by a constant. A column that repeats is multiplied once."""
    distinct, places = np.unique(columns, return_inverse=True)
    factors = graph.literal(np.full(len(distinct), factor))
    product = RowOp(width=len(distinct), operands=(distinct, factors), opcode=Opcode.MUL)
    return graph.add(product).columns[places]


def _take(table: Tensor, index: Tensor) -> Tensor:
    """Return `table[..., index]`, where the other dimensions of the two broadcast together."""
    graph = graph_of(table, index)
    source = lift(graph, table)
    table_rows = to_rows(source)
    table_rows.require_groups_of(source.shape[-1])
    (columns,) = table_rows.columns
    if len(columns) > MAX_TABLE_SIZE:
        raise Unsupported(f"looks values up in a table of more than {MAX_TABLE_SIZE:,}")
    nodes = graph.nodes_of(columns)
    is_stored = len(nodes) == 1 and isinstance(nodes[0], Parameter | Literal)
    if not is_stored:  # Copied, so that it lies in consecutive registers.
        copy = RowOp(width=len(columns), operands=(columns,), opcode=Opcode.COPY)
        columns = graph.add(copy).columns
    # A node outside the graph counts from 0, so its columns are offsets into the table.
    counted = from_node(graph, Node(width=len(columns)), source.shape, table_rows.token_stride)
    rows = to_rows(lift(graph, counted[..., :1]), lift(graph, index))
    offsets, indices = rows.columns
    size = source.shape[-1]
    if is_stored and len(columns) > size:
        # Transposed, so that what one index selects, such as an expert's bias, is consecutive.
        columns = columns.reshape(-1, size).T.reshape(-1)
        offsets, indices = offsets // size, _multiply(graph, indices, len(columns) // size)
    width = len(offsets)
    flat_index = graph.add(
        RowOp(width=width, operands=(indices, graph.literal(offsets)), opcode=Opcode.ADD)
    )
    node = RowOp(
        width=width,
        operands=(flat_index.columns, columns),
        opcode=Opcode.LOOKUP if is_stored else Opcode.TAKE,
    )
    return from_node(graph, graph.add(node), rows.shape, rows.token_stride, source.dtype)
