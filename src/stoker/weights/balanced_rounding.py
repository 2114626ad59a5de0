"""Rounds weights to int8 so that the errors of each row add up to about zero.

Most outputs of a GELU are slightly negative. So with plain rounding, the sum of a row's errors
becomes a bias that is alike for every token, and which pooling does not average out. In
all-mpnet-base-v2, that bias is a third of w8a8's whole error.
"""

import torch
from torch import Tensor

_INT8_MAX = 127
_TIE_BREAK = 2.0**-40  # Times a column's index. Equal weights are then chosen in a fixed order.


def round_balanced(rows: Tensor) -> Tensor:
    """Return float32 rows that a back end's int8, with a scale for each row, holds exactly.

    The weights that lie nearest to halfway between two integers are rounded the other way.
    """
    values = rows.double()
    scales = values.abs().amax(1, keepdim=True) / _INT8_MAX
    scaled = (values / scales).nan_to_num()
    rounded = scaled.round()
    errors = scaled - rounded
    shortfalls = errors.sum(1, keepdim=True).round()
    directions, counts = shortfalls.sign(), shortfalls.abs()
    closeness = errors * directions + _TIE_BREAK * torch.arange(rows.shape[1])
    columns = closeness.topk(int(counts.max())).indices
    is_moved = torch.arange(columns.shape[1]) < counts
    return (rounded.scatter_add(1, columns, directions * is_moved) * scales).float()
