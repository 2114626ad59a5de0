from enum import Enum
from typing import overload

from stoker.ops._kernels.base import Dtype, View

PIECE_BYTES: int

class Packing(Enum):
    bytes = 0
    row_words = 1
    column_words = 2
    interleaved_words = 3
    row_pairs = 4

class Coding:
    span: int
    zeros: bool
    ordered: bool
    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(
        self,
        span: int,
        scales: Dtype,
        fp8: bool,
        shared: bool,
        zeros: bool,
        ordered: bool,
        exact: bool,
        /,
    ) -> None: ...

class Matrix:
    bytes: int
    bits: int
    outputs: int
    inputs: int
    coding: Coding
    last: int
    def __init__(
        self,
        data: int,
        dtype: Dtype,
        bits: int,
        outputs: int,
        inputs: int,
        coding: Coding,
        first: int,
        last: int,
        /,
    ) -> None: ...
    def holder(self, output: int, /) -> Matrix: ...

def join(address: int, pieces: list[Matrix], /) -> Matrix: ...
def pack_levels(
    rows: View, packing: Packing, first: int, outputs: int, into: Matrix, /
) -> bool: ...
def pack_scales(scales: int, zeros: int, first: int, count: int, into: Matrix, /) -> None: ...
def reorder(order: int, matrix: Matrix, /) -> None: ...

class MatrixCalls:
    def pack(self, rows: int, dtype: Dtype, first: int, count: int, into: Matrix, /) -> None: ...
    def embed(self, table: Matrix, ids: int, lowest: int, out: View, /) -> None: ...
    def linear(self, x: View, weight: Matrix, bias: int, out: int, /) -> None: ...
