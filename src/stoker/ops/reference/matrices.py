"""Weights: room for them, filling it, and products with them."""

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
    def matrices(self, layouts: Sequence[Layout]) -> list[Matrices]:
        *places, total = accumulate(map(storage.bytes_of, layouts), initial=0)
        memory = self.card.weights(total)
        return [storage.carve(each, memory, at) for each, at in zip(layouts, places, strict=True)]

    def matrix_bytes(self, layout: Layout) -> int:
        return storage.bytes_of(layout)

    def fill(self, matrix: Matrices, first: int, rows: Tensor) -> None:
        piece = matrix.holder(first)
        with self.card.aside():
            if piece.coding:
                self._store(piece.packed(first, quantize(self._to_pack(rows), piece.coding)))
            else:
                self.card.upload(rows, piece.levels[0, first - piece.first :][: len(rows)])

    def fill_coded(self, matrix: Matrices, first: int, coded: Coded) -> bool:
        with self.card.aside():
            moved = [self._to_pack(each) if isinstance(each, Tensor) else each for each in coded]
            try:
                self._store(matrix.holder(first).packed(first, Coded._make(moved)))
            except ValueError:
                return False
        return True

    def embed(self, table: Matrices, ids: Tensor, lowest: int = 0) -> Tensor:
        (piece,), (outputs, inputs, *_) = table.pieces, table.layout
        held = (ids >= lowest) & (ids < lowest + outputs)
        rows = piece.floats((ids - lowest) * held, inputs)[0].contiguous()
        return rows.to(self.floats(table.layout.dtype)).masked_fill(~held[:, None], 0)

    def linear(self, x: Tensor, weight: Matrices, bias: Tensor | None = None) -> Tensor:
        out = self._products(x[None], weight)[0]
        return out if bias is None else out + bias

    def _products(
        self, x: Tensor, matrices: Matrices, which: Tensor | slice = slice(None)
    ) -> Tensor:
        """Each of `x` times one of the stack. Levels become floats only a slab at a time."""
        self._tick()
        # On the host this is the oracle. An accelerator is only fast in 16 bits.
        dtype = torch.float32 if self.card.is_host else TORCH[matrices.layout.dtype]
        x, inputs, outs = x.to(dtype), matrices.layout.inputs, []
        step = max(1, SLAB_FLOATS // (len(x) * inputs))
        for piece in (each.of(which) for each in matrices.pieces):
            for first in range(0, piece.last - piece.first, step):
                outs.append(x @ piece.floats(slice(first, first + step), inputs).to(dtype).mT)
        return torch.cat(outs, 2).float()

    def _to_pack(self, host: Tensor) -> Tensor:
        """Where it will be packed."""
        return host

    def _store(self, copies: Iterable[tuple[Tensor, Tensor]]) -> None:
        for source, target in copies:
            if source.device == target.device:
                target.copy_(source)
            else:
                self.card.upload(source, target)
