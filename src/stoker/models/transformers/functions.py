"""Torch functions that the tracer takes whole, before they turn into ATen operators.

They are those that use a weight as a matrix, those whose result no symbolic tensor can hold, and
those that make a tensor for the tokens out of nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from stoker.models.interfaces import ContextLimit
from stoker.models.transformers import complex_numbers
from stoker.models.transformers.context_length import LastPosition
from stoker.models.transformers.graph import Embedding, Graph, Linear, Lookup, Unsupported
from stoker.models.transformers.sparse_attention import IndexerScores
from stoker.models.transformers.symbolic import (
    NUM_TOKENS,
    Symbolic,
    SymbolicWeight,
    from_node,
    lift,
    positions,
    to_rows,
)

_MIN_POSITION_TABLE_SIZE = 100  # A shorter dimension is more likely that of heads or frequencies.


class TracingMode(TorchFunctionMode):
    """While active, adds matmuls and embedding lookups to the graph."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self.is_transposed: dict[
            str, bool
        ] = {}  # Whether each matrix is kept as [inputs, outputs].
        self.limits: list[ContextLimit] = []
        # Each returns None if the call is not of its concern.
        self._handlers: dict[Any, Callable[..., object]] = {
            torch.arange: self._arange,
            Tensor.__getitem__: self._slice,
            torch.empty: self._zeros,
            torch.zeros: self._zeros,
            functional.embedding: self._embedding,
            functional.linear: self._linear,
            functional.one_hot: self._one_hot,
            torch.polar: complex_numbers.polar,
            torch.view_as_complex: complex_numbers.view_as_complex,
            torch.addmm: self._addmm,
            torch.max: self._max,
            Tensor.max: self._max,
            torch.mm: self._matmul,
            Tensor.mm: self._matmul,
            torch.matmul: self._matmul,
            Tensor.matmul: self._matmul,
            Tensor.__matmul__: self._matmul,
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        handler = self._handlers.get(func)
        result = handler(*args, **kwargs or {}) if handler else None
        return func(*args, **kwargs or {}) if result is None else result

    def _arange(self, *bounds: Any, dtype: Any = None, **kwargs: Any) -> Tensor | None:
        """The traced sequence starts at 0, so a count of its length is the positions."""
        if not bounds or not all(type(bound) is int for bound in bounds) or "step" in kwargs:
            return None
        counted = range(*bounds)
        if len(counted) != NUM_TOKENS or counted.step != 1:
            return None
        return (positions(self.graph) + counted.start).to(dtype or torch.int64)

    def _slice(self, table: Tensor, index: Any) -> Tensor | None:
        """A long table that is cut to the sequence's length is a lookup by position.

        Its first rows may be equal, and would then pass for a constant.
        """
        is_computed = type(table) is Tensor and table.is_floating_point()
        if not (is_computed or isinstance(table, SymbolicWeight)):
            return None
        parts = list(index) if isinstance(index, tuple) else [index]
        cuts = [i for i, part in enumerate(parts) if _is_first_tokens(part)]
        if len(cuts) != 1:
            return None
        parts[cuts[0]] = slice(None)
        whole, cut = table[tuple(parts)], table[index]
        for dim, size in enumerate(whole.shape):
            if size != cut.shape[dim] and size >= _MIN_POSITION_TABLE_SIZE:
                return whole.index_select(dim, positions(self.graph))
        return cut

    def _max(self, x: Tensor, *args: Any, **kwargs: Any) -> LastPosition | None:
        if args or kwargs or not isinstance(x, Symbolic) or x.is_floating_point():
            return None
        if not torch.equal(x.entries.flatten(), positions(self.graph).entries):
            return None
        return LastPosition(self.limits)

    def _zeros(self, *args: Any, **kwargs: Any) -> Tensor | None:
        """A buffer with a row for each token is symbolic, so that the model can write into it."""
        zeros: Tensor = torch.zeros(*args, **kwargs)
        if not (zeros.is_floating_point() and NUM_TOKENS in zeros.shape):
            return None
        return lift(self.graph, zeros)

    def _embedding(self, ids: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if not isinstance(weight, SymbolicWeight):
            return None
        if kwargs.get("max_norm"):
            raise Unsupported("renormalizes its embeddings")
        rows = to_rows(lift(self.graph, ids))
        (columns,) = rows.columns
        if ids.numel() != NUM_TOKENS or len(set(columns)) > 1:
            raise Unsupported("looks up embeddings by other ids than one for each token")
        num_rows, width = weight.shape
        self._note_orientation(weight)
        self.graph.lookups.append(Lookup(columns, num_rows))
        node = Embedding(
            width=width, operands=(columns[:1],), name=weight.weight_name, shape=(num_rows, width)
        )
        return from_node(self.graph, self.graph.add(node), (*ids.shape, width), width)

    def _note_orientation(self, weight: SymbolicWeight) -> None:
        """A matrix is loaded in one orientation, which every use of it must agree on."""
        is_transposed = weight.is_transposed
        if self.is_transposed.setdefault(weight.weight_name, is_transposed) != is_transposed:
            raise Unsupported(f"uses both {weight.weight_name} and its transpose")

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if not (isinstance(weight, SymbolicWeight) and weight.ndim == 2):
            return None
        rows = to_rows(lift(self.graph, input))
        out_features, in_features = weight.shape
        if rows.token_stride is None or in_features % 2:
            return None
        rows.require_groups_of(in_features)
        self._note_orientation(weight)
        rows_per_token = len(rows.columns[0]) // in_features
        bias_name = None
        if isinstance(bias, SymbolicWeight) and bias.shape == (out_features,):
            bias_name = bias.weight_name
        node = Linear(
            width=rows_per_token * out_features,
            operands=rows.columns,
            name=weight.weight_name,
            shape=(out_features, in_features),
            bias_name=bias_name,
            rows_per_token=rows_per_token,
        )
        stride = rows.token_stride // in_features * out_features
        shape = (*input.shape[:-1], out_features)
        result = from_node(self.graph, self.graph.add(node), shape, stride)
        return result if bias is None or bias_name else result + bias

    def _addmm(self, bias: Tensor, x: Tensor, weight: Tensor, **scales: Any) -> Tensor | None:
        if scales or not isinstance(weight, SymbolicWeight):
            return None
        return self._linear(x, weight.t(), bias)

    def _matmul(self, a: Tensor, b: Tensor) -> Tensor | IndexerScores | None:
        if IndexerScores.matches(a, b):
            return IndexerScores(a, lift(self.graph, b))
        if isinstance(b, SymbolicWeight) and b.ndim == 2:
            return self._linear(a, b.t())
        if isinstance(a, SymbolicWeight) and a.ndim == 2 and b.ndim >= 2:
            result = self._linear(b.mT, a)
            return None if result is None else result.mT
        return None

    def _one_hot(self, ids: Tensor, num_classes: int = -1) -> Tensor | None:
        if not isinstance(ids, Symbolic) or num_classes < 0:
            return None
        return (ids[..., None] == torch.arange(num_classes, dtype=torch.float32)).long()


def _is_first_tokens(index: object) -> bool:
    if not isinstance(index, slice) or isinstance(index.stop, Tensor):
        return False
    return index in (slice(NUM_TOKENS), slice(0, NUM_TOKENS))
