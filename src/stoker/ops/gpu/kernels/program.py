"""What the generated kernels of row programs call. They are compiled with this module's names."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.rowwise import sigmoid, tanh  # noqa: F401
from stoker.ops.gpu.kernels.topk import KEY_BOUND, index_of, sort_key  # noqa: F401


@triton.jit
def row_start(x: Value, stride: Value, last_row: Value, row: Value) -> Value:
    """An input of one row serves for every row.

    A stride of 0 would do that too, but Triton specializes on strides, and a batch of one row could
    then get another kernel, which adds in another order.
    """
    return x + tl.minimum(row, last_row).to(tl.int64) * stride


@triton.jit
def softplus(x: Value) -> Value:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # log(1 + small), corrected for the bits of `small` that the addition lost.
    log1p = tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))
    return tl.where(x > 0, x, 0) + log1p


@triton.jit
def to_index(x: Value, COUNT: constexpr) -> Value:
    """An index into a table of COUNT entries. NaN gives 0."""
    return tl.minimum(tl.where(x > 0, tl.minimum(x, 2.0**30), 0).to(tl.int32), COUNT - 1)


@triton.jit
def fold_sum(acc: Value, x: Value, mask: Value) -> Value:
    return acc + tl.where(mask, x, 0)


@triton.jit
def fold_max(acc: Value, x: Value, mask: Value) -> Value:
    return tl.where(mask, tl.maximum(acc, x, tl.PropagateNan.ALL), acc)


@triton.jit
def row_max(x: Value) -> Value:
    """The maximum of each row, or NaN if it has one. `tl.max` skips NaNs."""
    is_number = x == x
    return tl.max(tl.where(is_number, x, -float("inf")), 1) + tl.sum(tl.where(is_number, 0, x), 1)


@triton.jit
def fold_next_key(acc: Value, x: Value, mask: Value, index: Value, last_key: Value) -> Value:
    """Keeps the highest sort key that is below `last_key`. Any NaN ranks highest, as in torch."""
    bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FFFFFFF)
    key = sort_key(bits, index)
    return tl.where(mask & (key < last_key), tl.maximum(acc, key), acc)
