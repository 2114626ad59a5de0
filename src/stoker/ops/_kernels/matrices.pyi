from stoker.ops._kernels.base import Dtype, View

class Matrix:
    bytes: int
    outputs: int
    inputs: int
    def __init__(
        self, data: int, dtype: Dtype, bits: int, outputs: int, inputs: int, /
    ) -> None: ...

class MatrixCalls:
    def pack(self, rows: int, dtype: Dtype, first: int, count: int, into: Matrix, /) -> None: ...
    def embed(self, table: Matrix, ids: int, out: View, /) -> None: ...
    def linear(self, x: View, weight: Matrix, bias: int, out: int, /) -> None: ...
