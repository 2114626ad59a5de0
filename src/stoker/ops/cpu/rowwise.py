"""Norms, activations, gathers and RoPE on the C++ kernels."""

from torch import Tensor

from stoker.ops import _kernels
from stoker.ops.cpu.base import NO_VIEW, CpuBase, float_ptr, int_ptr, matrix_view, require
from stoker.ops.interface.rowwise import Activation, RowwiseOps


class CpuRowwise(CpuBase, RowwiseOps):
    """The row-wise operations on the C++ kernels."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        require(x.shape[1] % weight.numel() == 0, "rows that do not fit the norm's weight")
        out = self._buffers.new(*x.shape)
        self._dispatcher.rms_norm(
            matrix_view(x), float_ptr(weight), weight.numel(), eps, matrix_view(out)
        )
        return out

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        require(
            x.shape[1] == weight.numel() == bias.numel(), "rows that do not fit the norm's weight"
        )
        out = self._buffers.new(*x.shape)
        self._dispatcher.layer_norm(
            matrix_view(x), float_ptr(weight), float_ptr(bias), eps, matrix_view(out)
        )
        return out

    def activate(
        self, x: Tensor, activation: Activation, multiplier: Tensor | None = None
    ) -> Tensor:
        rows, width = (x if multiplier is None else multiplier).shape
        require(x.shape in ((rows, width), (rows, 1)), "factors of different shapes")
        out = self._buffers.new(rows, width)
        factors = NO_VIEW if multiplier is None else matrix_view(multiplier)
        self._dispatcher.activate(
            getattr(_kernels.Activation, activation), matrix_view(x), factors, matrix_view(out)
        )
        return out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self._buffers.new(*x.shape)
        self._dispatcher.scale(matrix_view(x), factor, matrix_view(out))
        return out

    def permute_columns(self, x: Tensor, perm: Tensor) -> Tensor:
        require(x.shape[1] >= perm.numel(), "a permutation that does not fit the rows")
        out = self._buffers.new(len(x), perm.numel())
        self._dispatcher.permute_columns(matrix_view(x), int_ptr(perm), matrix_view(out))
        return out

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        require(a.shape == b.shape, "terms of different shapes")
        out = self._buffers.new(*a.shape)
        self._dispatcher.add(matrix_view(a), matrix_view(b), matrix_view(out))
        return out

    def index_select(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self._buffers.new(indices.numel(), x.shape[1])
        self._dispatcher.index_select(matrix_view(x), int_ptr(indices), matrix_view(out))
        return out

    def cos_sin(self, positions: Tensor, inv_freq: Tensor, scale: float) -> Tensor:
        out = self._buffers.new(positions.numel(), 2 * inv_freq.numel())
        self._dispatcher.cos_sin(int_ptr(positions), float_ptr(inv_freq), scale, matrix_view(out))
        return out

    def apply_rope(
        self, x: Tensor, head_dim: int, rope_offset: int, cos_sin: Tensor, interleaved: bool
    ) -> Tensor:
        fits = x.shape[0] == cos_sin.shape[0] and x.shape[1] % head_dim == 0
        require(
            fits and rope_offset + cos_sin.shape[1] <= head_dim,
            "a RoPE table that does not fit the heads",
        )
        self._dispatcher.apply_rope(
            matrix_view(x), head_dim, rope_offset, matrix_view(cos_sin), interleaved
        )
        return x
