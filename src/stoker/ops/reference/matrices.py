"""Weights: room for them, filling it, and products with them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.errors import UsageError
from stoker.ops.interface.matrices import Layout, MatrixOps
from stoker.ops.interface.quantized import Coded
from stoker.ops.reference.base import TORCH, ReferenceBase
from stoker.ops.reference.quantized import dequantize


class ReferenceMatrices(ReferenceBase, MatrixOps):
    def matrices(self, layouts: Sequence[Layout]) -> list[Tensor]:
        return [torch.empty(each[:2], dtype=_dtype(each)) for each in layouts]

    def matrix_bytes(self, layout: Layout) -> int:
        if layout.format not in TORCH:
            raise UsageError(
                "--quantization needs the native kernels.", "Unset STOKER_CPU_KERNELS."
            )
        return layout.outputs * layout.inputs * _dtype(layout).itemsize

    def fill(self, matrix: Tensor, first: int, rows: Tensor) -> None:
        matrix[first : first + len(rows)] = rows

    def fill_coded(self, matrix: Tensor, first: int, coded: Coded) -> bool:
        self.fill(matrix, first, rows := dequantize(coded))
        return not rows.isnan().any()

    def embed(self, table: Tensor, ids: Tensor, lowest: int = 0) -> Tensor:
        held = (ids >= lowest) & (ids < lowest + len(table))
        return table[(ids - lowest) * held].float().masked_fill(~held[:, None], 0)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self._tick()
        return torch.nn.functional.linear(x, weight.float(), bias)


def _dtype(layout: Layout) -> torch.dtype:
    return torch.float32 if layout.pieces else TORCH[layout.format]
