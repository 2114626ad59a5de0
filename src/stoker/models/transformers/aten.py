"""ATen operators on symbolic tensors: data movement, and arithmetic in row program instructions.

Each function takes the operator, and then its arguments as ATen's schema has them.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from stoker.models.transformers.graph import Literal, Parameter, RowOp, Unsupported
from stoker.models.transformers.symbolic import (
    MAX_TABLE_SIZE,
    OPERATORS,
    Symbolic,
    SymbolicWeight,
    elementwise,
    from_node,
    graph_of,
    lift,
    over_last_dim,
    to_rows,
)
from stoker.ops.interface.program import Opcode

Function = TypeVar("Function", bound=Callable[..., Any])
Value = Tensor | float

# A product of two activations is a multiplication and a sum, which suits only small ones.
MAX_PRODUCT_TERMS = 2**22
MAX_INTEGER_FACTOR = 16  # A million ids or positions, times this, are still exact as floats.


def implements(*names: str) -> Callable[[Function], Function]:
    """Register a function for the operators with these names, and for their in-place forms."""

    def register(function: Function) -> Function:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


# Data movement.


@implements(
    "alias", "expand", "flip", "permute", "repeat", "roll", "select", "slice", "squeeze", "unfold",
    "unsqueeze", "diagonal", "split", "unsafe_split", "split_with_sizes", "unbind",
)  # fmt: skip
def _move(func: Any, x: Symbolic, *args: Any, **kwargs: Any) -> Any:
    result = func(x.entries, *args, **kwargs)
    if isinstance(result, Tensor):
        return x.with_entries(result)
    return [x.with_entries(each) for each in result]


@implements("t", "transpose")
def _transpose(func: Any, x: Symbolic, *dims: int) -> Any:
    if isinstance(x, SymbolicWeight) and x.ndim == 2:
        return x.transposed()
    return _move(func, x, *dims)


@implements("view", "_unsafe_view")
def _view(func: Any, x: Symbolic, shape: Sequence[int]) -> Tensor:
    return x.with_entries(x.entries.reshape(shape))


@implements("detach", "lift_fresh")
def _detach(func: Any, x: Symbolic) -> Tensor:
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


# Indexing.


@implements("gather")
def _gather(func: Any, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    source = lift(graph_of(x, index), x)
    if not isinstance(index, Symbolic):
        return source.with_entries(source.entries.gather(dim, index))
    index = index.movedim(dim, -1)
    table = source.movedim(dim, -1)[tuple(map(slice, index.shape[:-1]))]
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
    taken = _take(table, index.reshape(-1)).unflatten(-1, index.shape)
    return taken.movedim(list(range(-index.ndim, 0)), list(range(dim, dim + index.ndim)))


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
    copied = elementwise(Opcode.COPY, source.dtype, source)
    copy_node = graph.nodes[-1]
    rows = to_rows(lift(graph, copied[..., :1]), lift(graph, index))
    offsets = graph.literal(rows.columns[0] - copy_node.start)
    width = len(offsets)
    flat_index = graph.add(
        RowOp(width=width, operands=(rows.columns[1], offsets), opcode=Opcode.ADD)
    )
    node = RowOp(
        width=width,
        operands=(flat_index.columns, columns if is_stored else copy_node.columns),
        opcode=Opcode.LOOKUP if is_stored else Opcode.TAKE,
    )
    return from_node(graph, graph.add(node), rows.shape, rows.token_stride, source.dtype)


# Elementwise arithmetic.

_FLOAT_FUNCTIONS = {
    "sqrt": Opcode.SQRT,
    "exp": Opcode.EXP,
    "log": Opcode.LOG,
    "tanh": Opcode.TANH,
    "sigmoid": Opcode.SIGMOID,
    "erf": Opcode.ERF,
    "sin": Opcode.SIN,
    "cos": Opcode.COS,
}


def _is_number(value: Value, number: float) -> bool:
    return not isinstance(value, Symbolic) and np.ndim(value) == 0 and float(value) == number


def _result_type(*values: Value) -> torch.dtype:
    dtypes = [torch.as_tensor(each).dtype for each in values]
    if any(dtype.is_floating_point for dtype in dtypes):
        return torch.float32
    return torch.bool if set(dtypes) == {torch.bool} else torch.int64


def _binary(opcode: Opcode, a: Value, b: Value) -> Tensor:
    return elementwise(opcode, _result_type(a, b), a, b)


@implements(*_FLOAT_FUNCTIONS)
def _float_function(func: Any, x: Symbolic) -> Tensor:
    return elementwise(_FLOAT_FUNCTIONS[func.overloadpacket.__name__], torch.float32, x)


@implements("add", "sub")
def _add(func: Any, a: Tensor, b: Value, alpha: float = 1) -> Tensor:
    if _is_number(b, 0):
        return a.to(_result_type(a, b), copy=True)
    opcode = Opcode.ADD if func.overloadpacket.__name__ == "add" else Opcode.SUB
    return _binary(opcode, a, b if alpha == 1 else b * alpha)


@implements("mul")
def _mul(func: Any, a: Tensor, b: Value) -> Tensor:
    if _is_number(b, 1):
        return a.to(_result_type(a, b), copy=True)
    if _result_type(a, b) is torch.int64 and not (_is_small(a) or _is_small(b)):
        raise Unsupported("multiplies integers, whose product a float may not hold exactly")
    return _binary(Opcode.MUL, a, b)


def _is_small(value: Value) -> bool:
    if isinstance(value, Symbolic):
        return value.dtype is torch.bool
    return bool(torch.as_tensor(value).long().abs().max() <= MAX_INTEGER_FACTOR)


@implements("div")
def _div(func: Any, a: Tensor, b: Value, rounding_mode: str | None = None) -> Tensor:
    quotient = elementwise(Opcode.DIV, torch.float32, a, b)
    if rounding_mode is None:
        return quotient
    rounded = lift(quotient.graph, getattr(quotient, rounding_mode)())
    return rounded.with_entries(rounded.entries, _result_type(a, b))


@implements("pow")
def _pow(func: Any, base: Value, exponent: Value) -> Tensor:
    if isinstance(base, Tensor) and not isinstance(exponent, Tensor):
        if exponent < 0:
            return base.pow(-exponent).reciprocal()
        if exponent == 0.5:
            return base.sqrt()
        if exponent in (1, 2, 3, 4):
            result = base.clone()
            for _ in range(int(exponent) - 1):
                result = result * base
            return result
    log_base = base.log() if isinstance(base, Tensor) else math.log(base)
    return torch.exp(log_base * exponent)  # type: ignore[arg-type]


@implements("clamp")
def _clamp(func: Any, x: Tensor, min: Value | None = None, max: Value | None = None) -> Tensor:
    if min is not None:
        x = _binary(Opcode.MAX, x, min)
    return x if max is None else _binary(Opcode.MIN, x, max)


@implements("where")
def _where(func: Any, condition: Tensor, a: Value, b: Value) -> Tensor:
    return elementwise(Opcode.WHERE, _result_type(a, b), condition, a, b)


@implements("gelu")
def _gelu(func: Any, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * 0.5 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * 0.5 * (1 + torch.erf(x * math.sqrt(0.5)))


@implements("softplus")
def _softplus(func: Any, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return elementwise(Opcode.SOFTPLUS, torch.float32, x * beta) * (1 / beta)


def _less(a: Value, b: Value) -> Tensor:
    return elementwise(Opcode.LESS, torch.bool, a, b)


def _equal(a: Value, b: Value) -> Tensor:
    return elementwise(Opcode.EQUAL, torch.bool, a, b)


def _and(a: Tensor, b: Tensor) -> Tensor:
    return elementwise(Opcode.MIN, torch.bool, a.bool(), b.bool())


def _or(a: Tensor, b: Tensor) -> Tensor:
    return elementwise(Opcode.MAX, torch.bool, a.bool(), b.bool())


@implements("bitwise_and", "bitwise_or", "bitwise_not")
def _bitwise(func: Any, *operands: Tensor) -> Any:
    if any(getattr(each, "dtype", None) is not torch.bool for each in operands):
        raise Unsupported("computes with the bits of integers")
    return _FORMULAS[func.overloadpacket.__name__.replace("bitwise", "logical")](*operands)


# Operators that are a short formula in other operators.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "abs": lambda x: elementwise(Opcode.ABS, x.dtype, x),
    "floor": lambda x: elementwise(Opcode.FLOOR, x.dtype, x),
    "ceil": lambda x: -(-x).floor(),
    "trunc": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "neg": lambda x: x * -1,
    "rsub": lambda a, b: _binary(Opcode.SUB, b, a),
    "reciprocal": lambda x: elementwise(Opcode.DIV, torch.float32, 1.0, x),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "log2": lambda x: x.log() / math.log(2),
    "exp2": lambda x: 2**x,
    "log1p": lambda x: (x + 1).log(),
    "expm1": lambda x: (x * 0.5).tanh() * (x.exp() + 1),
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor"),
    "remainder": lambda a, b: (a - (a // b).float() * b).to(_result_type(a, b)),
    "maximum": lambda a, b: _binary(Opcode.MAX, a, b),
    "minimum": lambda a, b: _binary(Opcode.MIN, a, b),
    "clamp_min": lambda x, bound: _binary(Opcode.MAX, x, bound),
    "clamp_max": lambda x, bound: _binary(Opcode.MIN, x, bound),
    "lerp": lambda a, b, weight: a + (b - a) * weight,
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "relu": lambda x: x.clamp(min=0),
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, x * slope),
    "elu": lambda x, alpha=1, scale=1, input_scale=1: (
        scale * torch.where(x > 0, x, alpha * (x * input_scale).expm1())
    ),
    "glu": lambda x, dim=-1: x.chunk(2, dim)[0] * x.chunk(2, dim)[1].sigmoid(),
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * torch.nn.functional.softplus(x).tanh(),
    "log_sigmoid_forward": lambda x: (-torch.nn.functional.softplus(-x), x),
    "masked_fill": lambda x, mask, value: elementwise(Opcode.WHERE, x.dtype, mask, value, x),
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "le": lambda a, b: _or(_less(a, b), _equal(a, b)),
    "ge": lambda a, b: _or(_less(b, a), _equal(a, b)),
    "eq": _equal,
    "ne": lambda a, b: _equal(_equal(a, b), 0),
    "isnan": lambda x: operator.ne(x, x),
    "isinf": lambda x: x.abs() == math.inf,
    "logical_not": lambda x: _equal(x, 0),
    "logical_and": _and,
    "logical_or": _or,
    "std": lambda x, *args, **kwargs: torch.ops.aten.var.correction(x, *args, **kwargs).sqrt(),
    "amin": lambda x, *args: -(-x).amax(*args),
    "all": lambda x, *args: ~(x == 0).any(*args),
}


@implements(*_FORMULAS)
def _formula(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _FORMULAS[func.overloadpacket.__name__](*args, **kwargs)


# Reductions and products.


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
    func: Any, x: Tensor, dim: Any = None, correction: float = 1, keepdim: bool = False
) -> Tensor:
    total = (x - x.mean(dim, keepdim=True)).square().sum(dim, keepdim=keepdim)
    return total / (x.numel() / total.numel() - correction)


@implements("amax", "any")
def _amax(func: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _reduce(Opcode.REDUCE_MAX, x.bool() if "any" in func.__name__ else x, dim, keepdim)


@implements("linalg_vector_norm")
def _vector_norm(
    func: Any, x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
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
    result = (x - peak).exp().sum(dim, keepdim=True).log() + peak
    return result if keepdim else result.squeeze(dim)


@implements("_log_softmax")
def _log_softmax(func: Any, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return x - x.logsumexp(dim, keepdim=True)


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
