"""Weights: room for them, filling it, and products with them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stoker.errors import UsageError
from stoker.ops.interface.matrices import Layout, MatrixOps
from stoker.ops.reference.base import TORCH, ReferenceBase


class ReferenceMatrices(ReferenceBase, MatrixOps):
    def matrices(self, layouts: Sequence[Layout]) -> list[Tensor]:
        return [torch.empty(n, k, dtype=TORCH[kind]) for n, k, kind in layouts]

    def matrix_bytes(self, layout: Layout) -> int:
        if layout.format not in TORCH:
            raise UsageError(
                "--quantization needs the native kernels.", "Unset STOKER_CPU_KERNELS."
            )
        return layout.outputs * layout.inputs * TORCH[layout.format].itemsize

    def fill(self, matrix: Tensor, first: int, rows: Tensor) -> None:
        matrix[first : first + len(rows)] = rows

    def embed(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[ids].float()

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        self._tick()
        return torch.nn.functional.linear(x, weight.float(), bias)
