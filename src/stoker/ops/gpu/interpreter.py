"""Triton's interpreter, which runs the GPU kernels on a CPU for testing."""

from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def configure_interpreter() -> None:
    """Applies to every kernel that this process interprets."""
    np.seterr(all="ignore")  # Infinities are part of the kernels' arithmetic.
    InterpreterBuilder.create_dot = _ordered_dot


def _ordered_dot(builder: Any, a: Any, b: Any, accumulator: Any, *precision: Any) -> Any:
    """`tl.dot`, with each output's terms added from first to last.

    Triton's own calls BLAS, which on some processors rounds a row by its place in the tile, so no
    kernel would be batch-invariant. Elementwise operations round alike on every processor.
    """
    sums = accumulator.data.copy()
    left, right = (x.data.astype(sums.dtype, order="C") for x in (a, b))
    for k in range(left.shape[-1]):
        sums += left[..., :, k, None] * right[..., None, k, :]
    return TensorHandle(sums, accumulator.dtype.scalar)
