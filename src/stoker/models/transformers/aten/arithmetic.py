"""Elementwise operators, written in the instructions of row programs."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.models.transformers.graph import Unsupported
from stoker.models.transformers.integers import limit_magnitude, magnitude
from stoker.models.transformers.symbolic import (
    Symbolic,
    Value,
    elementwise,
    implements,
    lift,
)
from stoker.ops.interface.program import Opcode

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


def _binary(opcode: Opcode, a: Value, b: Value) -> Symbolic:
    return elementwise(opcode, _result_type(a, b), a, b)


@implements(*_FLOAT_FUNCTIONS)
def _float_function(func: Any, x: Symbolic) -> Tensor:
    return elementwise(_FLOAT_FUNCTIONS[func.overloadpacket.__name__], torch.float32, x)


@implements("add", "sub")
def _add(func: Any, a: Tensor, b: Value, alpha: float = 1) -> Tensor:
    if _is_number(b, 0):
        return a.to(_result_type(a, b), copy=True)
    if _result_type(a, b) is torch.bool:
        return _or(a, torch.as_tensor(b))
    opcode = Opcode.ADD if func.overloadpacket.__name__ == "add" else Opcode.SUB
    term = b if alpha == 1 else b * alpha
    result = _binary(opcode, a, term)
    if result.dtype is torch.int64:
        limit_magnitude(result, magnitude(a) + magnitude(term))
    return result


@implements("mul")
def _mul(func: Any, a: Tensor, b: Value) -> Tensor:
    if _is_number(b, 1):
        return a.to(_result_type(a, b), copy=True)
    result = _binary(Opcode.MUL, a, b)
    if result.dtype is torch.int64:
        limit_magnitude(result, magnitude(a) * magnitude(b))
    return result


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
        if exponent in (0, 1):
            return base.clone() if exponent else torch.ones_like(base)
        if exponent % 1 == 0:  # The base may be negative, so it has no logarithm.
            root = base.pow(exponent // 2)
            return root * root * base if exponent % 2 else root * root
    if _result_type(base, exponent) is torch.int64:
        raise Unsupported("computes powers of integers, which a float may not hold exactly")
    log_base = base.log() if isinstance(base, Tensor) else math.log(base)
    return torch.as_tensor(log_base * exponent).exp()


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
    result = elementwise(Opcode.SOFTPLUS, torch.float32, x * beta) * (1 / beta)
    # From 20 on, the function rounds to its argument anyway.
    return result if threshold >= 20 else torch.where(x * beta > threshold, x, result)


@implements("round")
def _round(func: Any, x: Tensor) -> Tensor:
    """Round to the nearest integer, and a half to the even one."""
    below = x.floor()
    fraction = x - below
    return below + ((fraction > 0.5) | (fraction == 0.5) & (below % 2 == 1))


@implements("nan_to_num")
def _nan_to_num(
    func: Any,
    x: Tensor,
    nan: float | None = None,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Tensor:
    largest = torch.finfo(torch.float32).max
    x = x.masked_fill(x.isnan(), nan or 0.0)
    x = x.masked_fill(x == math.inf, largest if posinf is None else posinf)
    return x.masked_fill(x == -math.inf, -largest if neginf is None else neginf)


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
    "exp2": lambda x: 2.0**x,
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
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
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
}


@implements(*_FORMULAS)
def _formula(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _FORMULAS[func.overloadpacket.__name__](*args, **kwargs)
