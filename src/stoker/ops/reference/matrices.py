"""Allocating and loading weight matrices, embedding lookup and matmul in plain torch."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from stoker.ops.interface.matrices import Layout, MatrixOps
from stoker.ops.interface.quantized import Coded
from stoker.ops.reference import storage
from stoker.ops.reference.base import SLAB_FLOATS, TORCH, ReferenceBase
from stoker.ops.reference.quantized import quantize
from stoker.ops.reference.storage import Matrices


class ReferenceMatrices(ReferenceBase, MatrixOps):
    """The weight matrix operations in plain torch."""

    def matrices(self, layouts: Sequence[Layout]) -> list[Matrices]:
        *offsets, total = accumulate(map(storage.bytes_of, layouts), initial=0)
        memory = self.card.weights(total)
        return [
            storage.carve(matrix_format, memory, offset)
            for matrix_format, offset in zip(layouts, offsets, strict=True)
        ]

    def matrix_bytes(self, layout: Layout) -> int:
        return storage.bytes_of(layout)

    def fill(self, matrix: Matrices, first: int, rows: Tensor) -> None:
        segment = matrix.holder(first)
        with self.card.aside():
            if segment.coding:
                self._copy_all(segment.packed(first, quantize(self._to_pack(rows), segment.coding)))
            else:
                self.card.upload(rows, segment.levels[0, first - segment.first :][: len(rows)])

    def fill_coded(self, matrix: Matrices, first: int, coded: Coded) -> bool:
        with self.card.aside():
            moved = [self._to_pack(each) if isinstance(each, Tensor) else each for each in coded]
            try:
                self._copy_all(matrix.holder(first).packed(first, Coded._make(moved)))
            except ValueError:
                return False
        return True

    def embed(self, table: Matrices, ids: Tensor, lowest: int = 0) -> Tensor:
        (segment,) = table.pieces
        is_remote = (ids < lowest) | (ids >= lowest + table.layout.outputs)
        local_ids = (ids - lowest).masked_fill_(is_remote, 0)
        rows = segment.floats(local_ids, table.layout.inputs)[0].contiguous()
        return rows.to(self.floats(table.layout.dtype)).masked_fill(is_remote[:, None], 0)

    def linear(self, x: Tensor, weight: Matrices, bias: Tensor | None = None) -> Tensor:
        out = self._batched_matmul(x[None], weight)[0]
        return out if bias is None else out + bias

    def _batched_matmul(
        self, x: Tensor, matrices: Matrices, selection: Tensor | slice = slice(None)
    ) -> Tensor:
        """Multiply `x[i]` by the i-th selected matrix, dequantizing a few outputs at a time."""
        self._tick()
        # On the CPU this is the oracle, so it uses float32. An accelerator is fast only in 16 bits.
        dtype = torch.float32 if self.card.is_host else TORCH[matrices.layout.dtype]
        x = x.to(dtype)
        in_features = matrices.layout.inputs
        outs = []
        step = max(1, SLAB_FLOATS // (len(x) * in_features))
        for segment in (each.of(selection) for each in matrices.pieces):
            for first in range(0, segment.last - segment.first, step):
                outs.append(
                    x @ segment.floats(slice(first, first + step), in_features).to(dtype).mT
                )
        return torch.cat(outs, 2).float()

    def _to_pack(self, host: Tensor) -> Tensor:
        """Move a tensor to where weights are repacked, which here is the host."""
        return host

    def _copy_all(self, copies: Iterable[tuple[Tensor, Tensor]]) -> None:
        for source, target in copies:
            if source.device == target.device:
                target.copy_(source)
            else:
                self.card.upload(source, target)
