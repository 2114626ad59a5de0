"""Norms, activations, gathers and RoPE on the C++ kernels."""

from torch import Tensor

from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, float_ptr, int_ptr, matrix_view, require
from stoker.ops.interface.layers import Activation, LayerOps

_NO_VIEW = (0, 0, 0, 0)


class CpuLayers(CpuBase, LayerOps):
    """The row-wise operations on the C++ kernels."""

    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        require(x.shape[1] % gain.numel() == 0, "rows that do not fit the norm's weight")
        out = self._buffers.new(*x.shape)
        self._dispatcher.rms_norm(
            matrix_view(x), float_ptr(gain), gain.numel(), eps, matrix_view(out)
        )
        return out

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
        require(
            x.shape[1] == gain.numel() == bias.numel(), "rows that do not fit the norm's weight"
        )
        out = self._buffers.new(*x.shape)
        self._dispatcher.layer_norm(
            matrix_view(x), float_ptr(gain), float_ptr(bias), eps, matrix_view(out)
        )
        return out

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        rows, width = (x if times is None else times).shape
        require(x.shape in ((rows, width), (rows, 1)), "factors of different shapes")
        out = self._buffers.new(rows, width)
        factors = _NO_VIEW if times is None else matrix_view(times)
        self._dispatcher.activate(
            getattr(_kernels.Activation, kind), matrix_view(x), factors, matrix_view(out)
        )
        return out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self._buffers.new(*x.shape)
        self._dispatcher.scale(matrix_view(x), factor, matrix_view(out))
        return out

    def columns(self, x: Tensor, order: Tensor) -> Tensor:
        require(x.shape[1] == order.numel(), "a permutation that does not fit the rows")
        out = self._buffers.new(*x.shape)
        self._dispatcher.permute_columns(matrix_view(x), int_ptr(order), matrix_view(out))
        return out

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        require(a.shape == b.shape, "terms of different shapes")
        out = self._buffers.new(*a.shape)
        self._dispatcher.add(matrix_view(a), matrix_view(b), matrix_view(out))
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._buffers.new(rows.numel(), x.shape[1])
        self._dispatcher.index_select(matrix_view(x), int_ptr(rows), matrix_view(out))
        return out

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._buffers.new(positions.numel(), 2 * frequencies.numel())
        self._dispatcher.cos_sin(
            int_ptr(positions), float_ptr(frequencies), scale, matrix_view(out)
        )
        return out

    def rotate(
        self, x: Tensor, head_dim: int, skip: int, angles: Tensor, interleaved: bool
    ) -> Tensor:
        fits = x.shape[0] == angles.shape[0] and x.shape[1] % head_dim == 0
        require(
            fits and skip + angles.shape[1] <= head_dim, "a RoPE table that does not fit the heads"
        )
        self._dispatcher.apply_rope(
            matrix_view(x), head_dim, skip, matrix_view(angles), interleaved
        )
        return x
