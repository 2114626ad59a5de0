"""Products with weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from stoker.ops.gpu.base import HOPPER, REGISTERS, GpuBase, covering, parts, stride
from stoker.ops.gpu.kernels.product import product
from stoker.ops.reference.base import TORCH
from stoker.ops.reference.matrices import ReferenceMatrices
from stoker.ops.reference.storage import Matrices


class _Tile(NamedTuple):
    BM: int
    BN: int
    BK: int
    num_warps: int
    num_stages: int


_THIN = _Tile(16, 32, 128, 4, 4)
_MIDDLE = _Tile(64, 64, 64, 4, 4)
_THICK = _Tile(128, 128, 64, 8, 3)
_NARROWER = _Tile(128, 64, 64, 8, 3)  # Before Hopper, operands pass through registers too.
_FLOAT32 = _Tile(32, 64, 32, 4, 2)  # It has no tensor cores that keep all its bits.


class Sorted(NamedTuple):
    """Pairs of a row and one of its experts, in the order of the experts."""

    pairs: Tensor
    bounds: Tensor


class GpuMatrices(GpuBase, ReferenceMatrices):
    def linear(self, x: Tensor, weight: Matrices, bias: Tensor | None = None) -> Tensor:
        (piece, *others), dtype = weight.pieces, TORCH[weight.layout.dtype]
        if piece.coding or others or self.invariant:
            return self._multiply(x, weight, bias)
        bias = None if bias is None else bias.to(dtype)
        return torch.nn.functional.linear(x.to(dtype), piece.levels[0], bias)

    def _multiply(
        self, x: Tensor, matrices: Matrices, bias: Tensor | None = None, by: Sorted | None = None
    ) -> Tensor:
        """A stack is one of experts `by` which the rows are sorted, or else one of heads."""
        layout, size = matrices.layout, matrices.size
        x, (pairs, bounds) = x.to(TORCH[layout.dtype]), by or (None, None)
        rows, heads = (len(by.pairs), 1) if by else (len(x), size)
        tile = self._tile(x.dtype, 2 * parts(rows, size) if by else rows)
        tiles = min(rows, rows // tile.BM + size) if by else parts(rows, tile.BM)
        out = x.new_empty(rows, heads * layout.outputs)
        for piece in matrices.pieces:
            left, coding, outputs = x, piece.coding, piece.last - piece.first
            if piece.order is not None and size == 1:  # Once, and not for each tile of outputs.
                left, piece = x.index_select(1, piece.order[0]), piece._replace(order=None)
            if coding and coding.levels == "fp8":
                piece = piece._replace(levels=self._readable(piece.levels))
            self.launch(
                product, (tiles, parts(outputs, tile.BN), heads),
                left, None if bias is None else bias[piece.first :], out[:, piece.first :],
                pairs, bounds, *piece.tensors,
                *(0 if each is None or size == 1 else each.stride(0) for each in piece.tensors),
                rows, outputs, layout.inputs, coding.span if coding else 0, size,
                stride(left), stride(out),
                *((x.shape[1] // heads, layout.outputs) if heads > 1 else (0, 0)),
                BITS=coding.bits if coding else 0, SHARING=piece.sharing, COPIES=rows // len(x),
                EXPERTS=covering(size + 1) if by else 0, maxnreg=REGISTERS, **tile._asdict(),
            )  # fmt: skip
        return out

    def _tile(self, dtype: torch.dtype, rows: int) -> _Tile:
        if dtype == torch.float32:
            return _FLOAT32
        # Tiles of other heights take other instructions, which need not round alike.
        if self.invariant or _THIN.BM < rows <= 2 * _THICK.BM:
            return _MIDDLE
        if rows <= _THIN.BM:
            return _THIN
        return _THICK if self.card.capability >= HOPPER else _NARROWER

    def _to_pack(self, host: Tensor) -> Tensor:
        return self.card.upload(host)
