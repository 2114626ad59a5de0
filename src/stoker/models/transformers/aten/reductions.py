"""Operators over one token's values together: reductions, top-k, norms and small matmuls."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker.models.transformers.graph import Unsupported
from stoker.models.transformers.symbolic import (
    Symbolic,
    implements,
    lift,
    over_last_dim,
)
from stoker.ops.interface.program import Opcode

# A product of two activations is a multiplication and a sum, which suits only small ones.
MAX_PRODUCT_TERMS = 2**22


def _reduce(opcode: Opcode, x: Tensor, dims: Sequence[int] | int | None, keepdim: bool) -> Tensor:
    assert isinstance(x, Symbolic)
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    reduced = sorted(dim % x.ndim for dim in dims)
    kept = [dim for dim in range(x.ndim) if dim not in reduced]
    groups = x.with_entries(x.entries.permute(*kept, *reduced).flatten(len(kept)))
    is_count = opcode is Opcode.REDUCE_SUM and x.dtype is torch.bool
    result = over_last_dim(opcode, groups, torch.int64 if is_count else x.dtype)
    if keepdim:
        return result.reshape([1 if dim in reduced else size for dim, size in enumerate(x.shape)])
    return result.squeeze(-1)


@implements("sum")
def _sum(func: Any, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _reduce(Opcode.REDUCE_SUM, x, dim, keepdim)


@implements("mean")
def _mean(
    func: Any, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    total = _reduce(Opcode.REDUCE_SUM, x, dim, keepdim)
    return total / (x.numel() / total.numel())


@implements("var")
def _var(
    func: Any, x: Tensor, dim: Any = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    correction = 1 if correction is None else correction
    total = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    return total / (x.numel() / total.numel() - correction)


@implements("std")
def _std(func: Any, *args: Any, **kwargs: Any) -> Tensor:
    return _var(func, *args, **kwargs).sqrt()


@implements("amax", "any")
def _amax(func: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(Opcode.REDUCE_MAX, x.bool() if "any" in func.__name__ else x, dim, keepdim)


@implements("amin")
def _amin(func: Any, x: Tensor, *args: Any) -> Tensor:
    return -(-x).amax(*args)


@implements("all")
def _all(func: Any, x: Tensor, *args: Any) -> Tensor:
    return ~(x == 0).any(*args)


@implements("linalg_vector_norm")
def _vector_norm(
    func: Any, x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    if ord == math.inf:
        return _reduce(Opcode.REDUCE_MAX, x.abs(), dim, keepdim)
    return x.abs().pow(ord).sum(dim, keepdim=keepdim).pow(1 / ord)


@implements("topk")
def _topk(
    func: Any, x: Symbolic, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Tensor, Tensor]:
    scores = lift(x.graph, (x if largest else -x).movedim(dim, -1))
    indices = over_last_dim(Opcode.TOPK, scores, torch.int64, k).movedim(-1, dim)
    return x.gather(dim, indices), indices


@implements("sort")
def _sort(
    func: Any, x: Symbolic, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Tensor, Tensor]:
    return _topk(func, x, x.shape[dim], dim, descending)


@implements("max", "min")
def _extreme(func: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _extreme(func, x.flatten(), 0)[0]
    values, indices = x.topk(1, dim, largest="max" in func.__name__)
    return (values, indices) if keepdim else (values.squeeze(dim), indices.squeeze(dim))


@implements("argmax", "argmin")
def _arg_extreme(func: Any, x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return _extreme(func, x, dim, keepdim)[1]


@implements("_softmax")
def _softmax(func: Any, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    weights = (x - x.amax(dim, keepdim=True)).exp()
    return weights / weights.sum(dim, keepdim=True)


@implements("logsumexp")
def _logsumexp(func: Any, x: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    peak = x.amax(dim, keepdim=True)
    peak = peak.masked_fill(peak.isinf(), 0)
    result = (x - peak).exp().sum(dim, keepdim=True).log() + peak
    return result if keepdim else result.squeeze(dim)


@implements("_log_softmax")
def _log_softmax(func: Any, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


@implements("native_layer_norm")
def _layer_norm(
    func: Any, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    dims = list(range(-len(shape), 0))
    mean = x.mean(dims, keepdim=True)
    centered = x - mean
    inverse_std = (centered.square().mean(dims, keepdim=True) + eps).rsqrt()
    result = centered * inverse_std
    if weight is not None:
        result = result * weight
    return result if bias is None else result + bias, mean, inverse_std


@implements("native_group_norm")
def _group_norm(
    func: Any, x: Tensor, weight: Any, bias: Any, *sizes_and_eps: Any
) -> tuple[Tensor, Tensor, Tensor]:
    *_, num_groups, eps = sizes_and_eps
    groups = x.reshape(len(x), num_groups, -1)
    normalized, mean, inverse_std = _layer_norm(func, groups, groups.shape[2:], None, None, eps)
    result = normalized.reshape(x.shape).movedim(1, -1)
    if weight is not None:
        result = result * weight
    return (result if bias is None else result + bias).movedim(-1, 1), mean, inverse_std


@implements("mm", "bmm")
def _matmul(func: Any, a: Tensor, b: Tensor) -> Tensor:
    if a.numel() * b.shape[-1] > MAX_PRODUCT_TERMS:
        raise Unsupported("multiplies large matrices outside a linear layer or attention")
    return (a.unsqueeze(-2) * b.transpose(-1, -2).unsqueeze(-3)).sum(-1)


@implements("addmm", "baddbmm")
def _add_matmul(
    func: Any, x: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    return x * beta + _matmul(func, a, b) * alpha
