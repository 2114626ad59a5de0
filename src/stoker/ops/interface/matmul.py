"""Weight matrices: allocating them, loading them, embedding lookup and matmul."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from stoker.config import Dtype, WeightFormat
from stoker.ops.interface.base import BaseOps
from stoker.ops.interface.quantization import QuantizedTensor, QuantSpec

MatrixHandle = Any  # Opaque: each back end has its own layout.


class MatrixFormat(NamedTuple):
    """The shape and storage format of a weight matrix."""

    out_features: int
    in_features: int
    weight_format: WeightFormat
    # If any part is pre-quantized: the output at which each segment ends, and its quantization.
    # A segment with None is stored in `weight_format`.
    segments: tuple[tuple[int, QuantSpec | None], ...] = ()
    dtype: Dtype = "float32"  # Of its matmuls, on a back end whose activations are not float32.
    # For int4 with no segments: the outputs to which a back end may give a fifth bit, in order.
    sensitive_outputs: tuple[range, ...] = ()


class MatrixOps(BaseOps):
    """Operations on weight matrices."""

    @abstractmethod
    def allocate_matrices(self, formats: Sequence[MatrixFormat]) -> list[MatrixHandle]:
        """Allocate weight matrices. With integer weights, `linear` may quantize its input too."""

    @abstractmethod
    def matrix_bytes(self, matrix_format: MatrixFormat) -> int: ...

    @abstractmethod
    def load_rows(self, matrix: MatrixHandle, first_row: int, rows: Tensor) -> None:
        """Load the weights of some outputs, from a contiguous host tensor of any float type."""

    @abstractmethod
    def load_quantized(
        self, matrix: MatrixHandle, first_row: int, quantized: QuantizedTensor
    ) -> bool:
        """Load the pre-quantized weights of some outputs.

        Return False if a value is invalid for its type: an FP8 NaN, or too large for four bits.
        """

    def compress_matrices(self, tick: Callable[[], None]) -> None:
        """Shrink the matrices allocated so far, without loss. Load them first, and stack later."""

    @abstractmethod
    def embed(self, table: MatrixHandle, input_ids: Tensor, vocab_start: int = 0) -> Tensor:
        """Look up embeddings in the shard from `vocab_start`. An id outside it gives zeros."""

    @abstractmethod
    def linear(self, x: Tensor, weight: MatrixHandle, bias: Tensor | None = None) -> Tensor: ...
