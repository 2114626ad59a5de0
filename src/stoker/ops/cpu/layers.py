"""Operations in which each row depends only on itself."""

from torch import Tensor

from stoker.ops import _kernels
from stoker.ops.cpu.base import CpuBase, floats, ints, require, view
from stoker.ops.interface.layers import Activation, LayerOps


class CpuLayers(CpuBase, LayerOps):
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        require(x.shape[1] % gain.numel() == 0, "rows that do not fit the gain")
        out = self._buffers.new(*x.shape)
        self._device.rms_norm(view(x), floats(gain), gain.numel(), eps, view(out))
        return out

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
        require(x.shape[1] == gain.numel() == bias.numel(), "rows that do not fit the gain")
        out = self._buffers.new(*x.shape)
        self._device.layer_norm(view(x), floats(gain), floats(bias), eps, view(out))
        return out

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        rows, width = (x if times is None else times).shape
        require(x.shape in ((rows, width), (rows, 1)), "factors of different shapes")
        out, factors = (
            self._buffers.new(rows, width),
            (0, 0, 0, 0) if times is None else view(times),
        )
        self._device.activate(getattr(_kernels.Activation, kind), view(x), factors, view(out))
        return out

    def scale(self, x: Tensor, factor: float) -> Tensor:
        out = self._buffers.new(*x.shape)
        self._device.scale(view(x), factor, view(out))
        return out

    def columns(self, x: Tensor, order: Tensor) -> Tensor:
        require(x.shape[1] == order.numel(), "an order that does not fit the rows")
        out = self._buffers.new(*x.shape)
        self._device.columns(view(x), ints(order), view(out))
        return out

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        require(a.shape == b.shape, "terms of different shapes")
        out = self._buffers.new(*a.shape)
        self._device.add(view(a), view(b), view(out))
        return out

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._buffers.new(rows.numel(), x.shape[1])
        self._device.take(view(x), ints(rows), view(out))
        return out

    def angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        out = self._buffers.new(positions.numel(), 2 * frequencies.numel())
        self._device.angles(ints(positions), floats(frequencies), scale, view(out))
        return out

    def rotate(
        self, x: Tensor, head_dim: int, skip: int, angles: Tensor, interleaved: bool
    ) -> Tensor:
        fits = x.shape[0] == angles.shape[0] and x.shape[1] % head_dim == 0
        require(fits and skip + angles.shape[1] <= head_dim, "angles that do not fit the heads")
        self._device.rotate(view(x), head_dim, skip, view(angles), interleaved)
        return x
