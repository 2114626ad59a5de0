"""Operations in which each row depends only on itself."""

from torch import Tensor

from stoker.ops.gpu.base import TILE, GpuBase, covering, parts, stride
from stoker.ops.gpu.kernels import rowwise
from stoker.ops.interface import Activation
from stoker.ops.reference.layers import ReferenceLayers


class GpuLayers(GpuBase, ReferenceLayers):
    def rms_norm(self, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        return self._norm(x, gain, None, eps)

    def layer_norm(self, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._norm(x, gain, bias, eps)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        like = x if times is None else times
        (rows, width), out = like.shape, like.new_empty(like.shape)
        self._by_tiles(
            rowwise.activate, rows, width, x, times, out, rows, stride(x), stride(like),
            KIND=kind, SPREAD=x.shape[1] < width,
        )  # fmt: skip
        return out

    def rotate(
        self, x: Tensor, head_dim: int, skip: int, angles: Tensor, interleaved: bool
    ) -> Tensor:
        each, pairs = x.shape[1] // head_dim, angles.shape[1] // 2
        tall = max(1, TILE // 2 // covering(pairs))
        self.launch(
            rowwise.rotate, (parts(len(x) * each, tall),), x, angles, len(x) * each, stride(x),
            PER_ROW=each, SIZE=head_dim, SKIP=skip, PAIRS=pairs, INTERLEAVED=interleaved,
            TALL=tall, WIDE=covering(pairs),
        )  # fmt: skip
        return x

    def _norm(self, x: Tensor, gain: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        size, out = len(gain), x.new_empty(x.shape)
        runs, wide = x.numel() // size, covering(size)
        tall = max(1, TILE // wide)
        self.launch(
            rowwise.norm, (parts(runs, tall),), x, gain, bias, out, runs, stride(x), float(eps),
            PER_ROW=x.shape[1] // size, SIZE=size, TALL=tall, WIDE=wide,
            num_warps=4 if wide <= 2 * TILE else 8,
        )  # fmt: skip
        return out
