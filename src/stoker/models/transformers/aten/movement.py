"""Operators that move, make or convert tensors. Most add nothing to the graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker.models.transformers.graph import Unsupported
from stoker.models.transformers.symbolic import (
    Symbolic,
    SymbolicWeight,
    Value,
    graph_of,
    implements,
    lift,
)


@implements(
    "alias", "expand", "flip", "repeat", "roll", "select", "slice", "squeeze", "unfold",
    "unsqueeze", "diagonal", "split", "unsafe_split", "split_with_sizes", "unbind",
)  # fmt: skip
def _move(func: Any, x: Symbolic, *args: Any, **kwargs: Any) -> Any:
    result = func(x.entries, *args, **kwargs)
    if isinstance(result, Tensor):
        return x.with_entries(result)
    return [x.with_entries(each) for each in result]


@implements("t", "transpose", "permute")
def _transpose(func: Any, x: Symbolic, *dims: Any) -> Any:
    if isinstance(x, SymbolicWeight) and x.ndim == 2:
        return x.as_view(transpose=func(torch.empty(1, 2), *dims).shape == (2, 1))
    return _move(func, x, *dims)


@implements("view", "_unsafe_view")
def _view(func: Any, x: Symbolic, shape: Sequence[int]) -> Tensor:
    return x.with_entries(x.entries.reshape(shape))


@implements("detach", "lift_fresh")
def _detach(func: Any, x: Symbolic) -> Tensor:
    if isinstance(x, SymbolicWeight):
        return x.as_view(transpose=False)
    return x.with_entries(x.entries)


@implements("clone")
def _clone(func: Any, x: Symbolic, **kwargs: Any) -> Tensor:
    return x.with_entries(func(x.entries, **kwargs))


@implements("cat", "stack")
def _join(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    graph = graph_of(*tensors)
    dtype = next((each.dtype for each in tensors if each.is_floating_point()), tensors[0].dtype)
    return Symbolic(graph, func([lift(graph, each).entries for each in tensors], dim), dtype)


@implements("constant_pad_nd")
def _pad(func: Any, x: Symbolic, pad: Sequence[int], value: float = 0) -> Tensor:
    return x.with_entries(func(x.entries, pad, int(lift(x.graph, value).entries)))


@implements("copy", "fill")
def _copy(func: Any, target: Symbolic, source: Value, non_blocking: bool = False) -> Tensor:
    return lift(target.graph, source).to(target.dtype).expand(target.shape)


@implements("zeros_like", "empty_like", "ones_like", "full_like")
def _full_like(func: Any, x: Symbolic, *fill: float, **kwargs: Any) -> Tensor:
    return _new_full(func, x, x.shape, *fill, **kwargs)


@implements("new_zeros", "new_empty", "new_ones", "new_full")
def _new_full(func: Any, x: Symbolic, shape: Sequence[int], *fill: float, **kwargs: Any) -> Tensor:
    value = fill[0] if fill else float("ones" in func.__name__)
    entries = lift(x.graph, value).entries.expand(tuple(shape)).contiguous()
    return x.with_entries(entries, kwargs.get("dtype"))


@implements("_to_copy")
def _cast(func: Any, x: Symbolic, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    dtype = dtype or x.dtype
    if dtype.is_floating_point and dtype.itemsize == 1:
        raise Unsupported("rounds its activations to 8 bits")
    if dtype is torch.bool and x.dtype is not torch.bool:
        return x != 0
    if x.is_floating_point() and not dtype.is_floating_point:
        x = lift(x.graph, x.trunc())
    return x.with_entries(x.entries.clone(), dtype)


@implements("_local_scalar_dense", "is_nonzero", "equal", "nonzero")
def _read_value(func: Any, *args: Any) -> None:
    raise Unsupported("chooses what to compute from the values in a tensor")
