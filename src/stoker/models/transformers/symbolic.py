"""Symbolic tensors, on which a transformers model runs once to reveal its graph.

A symbolic tensor has an index tensor of the same shape, whose entries name a graph column and the
token that the value belongs to. Operations that only move data run on the index tensor itself.
Operations that compute must read the same columns for every token, and only that token's. That
proves that nothing but the known attention and recurrent functions carries state between tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from stoker.models.transformers.graph import (
    BatchInput,
    Columns,
    Graph,
    Node,
    Parameter,
    RowOp,
    Unsupported,
)
from stoker.ops.interface.program import Opcode

NUM_TOKENS = 7  # The length of the traced sequence. Few other dimensions have this size.
MAX_TABLE_SIZE = 2**24  # Of a tensor that is not used as a matrix: floats count exactly up to here.

# An index entry is column << _TOKEN_BITS | token. Tokens count from 1, and a constant has 0.
_TOKEN_BITS = 3
_TOKEN_MASK = (1 << _TOKEN_BITS) - 1
_TOKEN_STEPS = np.arange(NUM_TOKENS, dtype=np.int32)[:, None]

Value = Tensor | float
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The implementation of each ATen operator, by its name. The package `aten` fills it.
_OPERATORS: dict[str, Callable[..., Any]] = {}


def implements(*names: str) -> Callable[[_Function], _Function]:
    """Register a function for the operators with these names, and for their in-place forms."""

    def register(function: _Function) -> _Function:
        _OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


class MixesTokens(Unsupported):
    """An operation reads other tokens than its own, or treats tokens differently."""

    def __init__(self) -> None:
        super().__init__("mixes tokens in a way that Stoker has no kernel for")


class Symbolic(Tensor):
    """A tensor whose values are columns of a graph."""

    graph: Graph
    _index: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, graph: Graph, index: Tensor, dtype: torch.dtype) -> Any:
        self = Tensor._make_wrapper_subclass(cls, index.shape, index.stride(), dtype=dtype)
        self.graph = graph
        self._index = None if index.is_meta else index
        return self

    def __init__(self, graph: Graph, index: Tensor, dtype: torch.dtype) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Symbolic({list(self.shape)}, {self.dtype})"

    @property
    def entries(self) -> Tensor:
        """The index tensor. A view's is a view of its base's, so writes in place reach both."""
        assert self._index is not None
        return self._index

    def with_entries(self, index: Tensor, dtype: torch.dtype | None = None) -> "Symbolic":
        return Symbolic(self.graph, index, dtype or self.dtype)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = func.overloadpacket.__name__
        kwargs = kwargs or {}
        if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed
        if name in _OPERATORS:
            return _OPERATORS[name](func, *args, **kwargs)
        if name.removesuffix("_") not in _OPERATORS:
            raise Unsupported(f"uses {name}, which Stoker has no kernel for")
        target = args[0]
        if not isinstance(target, Symbolic):
            raise Unsupported(f"writes into a constant tensor with {name}")
        functional = getattr(torch.ops.aten, name.removesuffix("_"))
        target.entries.copy_(lift(target.graph, functional(*args, **kwargs)).entries)
        return target


class SymbolicWeight(Symbolic):
    """A checkpoint tensor, or a matrix's transpose. It gets columns only if it is not a matrix."""

    weight_name: str
    stored: "SymbolicWeight | None" = None  # For a view, the tensor as the model keeps it.
    is_transposed = False

    @classmethod
    def of(cls, graph: Graph, name: str, like: Tensor) -> Self:
        weight = cls(graph, torch.empty(like.shape, device="meta"), like.dtype)
        weight.weight_name = name
        return weight

    def as_view(self, *, transpose: bool) -> "SymbolicWeight":
        """The same weight, or its transpose. It is a new object, as torch requires of a view."""
        like = torch.empty(self.shape, dtype=self.dtype, device="meta")
        view = SymbolicWeight.of(self.graph, self.weight_name, like.T if transpose else like)
        view.stored = self if self.stored is None else self.stored
        view.is_transposed = self.is_transposed != transpose
        return view

    @property
    def entries(self) -> Tensor:
        if self.stored is not None:
            return self.stored.entries.T if self.is_transposed else self.stored.entries
        if self._index is None:
            if self.numel() > MAX_TABLE_SIZE:
                raise Unsupported(f"uses {self.weight_name} in another way than as a matrix")
            node = Parameter(width=self.numel(), name=self.weight_name, shape=tuple(self.shape))
            self._index = from_node(self.graph, self.graph.add(node), self.shape, None).entries
        return self._index


class Rows(NamedTuple):
    """Tensors of one shape, as the columns that each reads for one token."""

    columns: tuple[Columns, ...]
    shape: torch.Size
    # The flattened tensors are [any, NUM_TOKENS, token_stride]. None if they are all constants.
    token_stride: int | None

    def require_groups_of(self, size: int) -> None:
        """Check that each run of `size` consecutive elements lies within one token."""
        if self.token_stride is not None and self.token_stride % size:
            raise MixesTokens


def to_rows(*tensors: Symbolic) -> Rows:
    """Broadcast tensors together, and check that every token reads the same columns of its own."""
    broadcast = np.broadcast_arrays(*(each.entries.numpy() for each in tensors))
    shape = torch.Size(broadcast[0].shape)
    flattened = [each.reshape(-1) for each in broadcast]
    stride = next(filter(None, map(_token_stride, flattened)), None)
    if stride is None:
        return Rows(tuple(each >> _TOKEN_BITS for each in flattened), shape, None)
    columns = []
    for entries in flattened:
        by_token = entries.reshape(-1, NUM_TOKENS, stride)
        first = by_token[:, :1]
        tokens = first & _TOKEN_MASK
        if tokens.max() > 1 or not np.array_equal(by_token, first + tokens * _TOKEN_STEPS):
            raise MixesTokens
        columns.append(first.reshape(-1) >> _TOKEN_BITS)
    return Rows(tuple(columns), shape, stride)


def token_columns(x: Symbolic) -> Columns:
    """The columns of a tensor whose outermost dimension above 1 is the tokens."""
    rows = to_rows(x)
    if rows.token_stride != x.numel() // NUM_TOKENS:
        raise MixesTokens
    return rows.columns[0]


def from_node(
    graph: Graph,
    node: Node,
    shape: Sequence[int],
    token_stride: int | None,
    dtype: torch.dtype = torch.float32,
) -> Symbolic:
    """A node's result as a tensor. `token_stride` is as in `Rows`."""
    entries = node.columns << _TOKEN_BITS
    if token_stride is not None:
        entries = entries.reshape(-1, 1, token_stride) + (_TOKEN_STEPS + 1)
    return Symbolic(graph, torch.from_numpy(entries).view(tuple(shape)), dtype)


def add_node(graph: Graph, node: Node, *row_shape: int) -> Symbolic:
    """Add a node to the graph, and return its result as [1, tokens, *row_shape]."""
    return from_node(graph, graph.add(node), (1, NUM_TOKENS, *row_shape), node.width)


def positions(graph: Graph) -> Symbolic:
    """Each token's position, as [tokens]."""
    node = next(n for n in graph.nodes if isinstance(n, BatchInput) and n.name == "positions")
    return from_node(graph, node, (NUM_TOKENS,), 1, torch.int64)


def lift(graph: Graph, value: Tensor | float) -> Symbolic:
    """Turn an ordinary tensor or a number into a symbolic one.

    Integers that count up over the tokens are positions. Anything else is a constant, and fails
    where it is used if it differs between tokens.
    """
    if isinstance(value, Symbolic):
        return value
    value = torch.as_tensor(value)
    if value.dtype is torch.int64 and value.numel() == NUM_TOKENS and NUM_TOKENS in value.shape:
        first = int(value.flatten()[0])
        if value.flatten().tolist() == list(range(first, first + NUM_TOKENS)):
            counted = positions(graph).view(value.shape) + first
            assert isinstance(counted, Symbolic)
            return counted
    columns = graph.literal(value.detach().float().numpy())
    return Symbolic(graph, torch.from_numpy(np.asarray(columns << _TOKEN_BITS)), value.dtype)


def graph_of(*values: object) -> Graph:
    return next(value.graph for value in values if isinstance(value, Symbolic))


def elementwise(opcode: Opcode, dtype: torch.dtype, *values: Tensor | float) -> Symbolic:
    """Apply an instruction to operands that broadcast together."""
    graph = graph_of(*values)
    rows = to_rows(*(lift(graph, value) for value in values))
    if rows.shape.numel() == 0:
        return Symbolic(graph, torch.empty(rows.shape, dtype=torch.int32), dtype)
    node = RowOp(width=len(rows.columns[0]), operands=rows.columns, opcode=opcode)
    return from_node(graph, graph.add(node), rows.shape, rows.token_stride, dtype)


def over_last_dim(opcode: Opcode, x: Symbolic, dtype: torch.dtype, top_k: int = 0) -> Symbolic:
    """Apply a reduction or TOPK to the last dimension, whose size becomes 1 or `top_k`."""
    rows = to_rows(x)
    group_size, result_size = x.shape[-1], top_k or 1
    rows.require_groups_of(group_size)
    node = RowOp(
        width=len(rows.columns[0]) // group_size * result_size,
        operands=rows.columns,
        opcode=opcode,
        group_size=group_size,
        top_k=top_k,
    )
    stride = rows.token_stride and rows.token_stride // group_size * result_size
    return from_node(x.graph, x.graph.add(node), (*x.shape[:-1], result_size), stride, dtype)


def _token_stride(entries: np.ndarray) -> int | None:
    """The distance from an entry of the first token to that of the second. None for constants."""
    tokens = entries & _TOKEN_MASK
    if not tokens.any():
        return None
    stride = int((tokens == 2).argmax() - (tokens == 1).argmax())
    if stride <= 0 or len(entries) % (NUM_TOKENS * stride):
        raise MixesTokens
    return stride
