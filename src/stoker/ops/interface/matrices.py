"""Weights: room for them, filling it, and products with them."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stoker.config import Dtype, WeightFormat
from stoker.ops.interface.base import BaseOps
from stoker.ops.interface.quantized import Coded, Coding

Matrix = Any  # Each device lays it out as it likes, and only it looks inside.


class Layout(NamedTuple):
    outputs: int
    inputs: int
    format: WeightFormat
    # If any came quantized: where each run of outputs ends, and its coding. None is `format`.
    pieces: tuple[tuple[int, Coding | None], ...] = ()
    dtype: Dtype = "float32"  # Of its products, on a device whose activations are not all float32.


class MatrixOps(BaseOps):
    @abstractmethod
    def matrices(self, layouts: Sequence[Layout]) -> list[Matrix]:
        """Room for weights. With integer ones, `linear` may quantize its inputs too."""

    @abstractmethod
    def matrix_bytes(self, layout: Layout) -> int: ...

    @abstractmethod
    def fill(self, matrix: Matrix, first: int, rows: Tensor) -> None:
        """Set some outputs' weights, from a contiguous host tensor of any float type."""

    @abstractmethod
    def fill_coded(self, matrix: Matrix, first: int, coded: Coded) -> bool:
        """Likewise. False if a level is none of its type: a NaN, or too large for four bits."""

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor, lowest: int = 0) -> Tensor:
        """The table starts at id `lowest`. An id that it does not hold gives zeros."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor: ...
