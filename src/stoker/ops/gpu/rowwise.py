"""Norms, activations and RoPE on a GPU."""

from torch import Tensor

from stoker.intmath import ceil_div
from stoker.ops.gpu.base import ELEMENTWISE_BLOCK, GpuBase, next_power_of_2, row_stride
from stoker.ops.gpu.kernels import rowwise as kernels
from stoker.ops.interface import Activation
from stoker.ops.reference.rowwise import ReferenceRowwise


class GpuRowwise(GpuBase, ReferenceRowwise):
    """Operations in which each row depends only on itself, so they are always batch-invariant."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._launch_norm(x, weight, None, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._launch_norm(x, weight, bias, eps)

    def activate(
        self, x: Tensor, activation: Activation, multiplier: Tensor | None = None
    ) -> Tensor:
        widest = x if multiplier is None else multiplier
        num_rows, width = widest.shape
        out = widest.new_empty(num_rows, width)
        self._launch_elementwise(
            kernels.act_and_mul, num_rows, width,
            x, multiplier, out, num_rows, row_stride(x), row_stride(widest),
            ACTIVATION=activation, BROADCAST=x.shape[1] < width,
        )  # fmt: skip
        return out

    def apply_rope(
        self, x: Tensor, head_dim: int, rope_offset: int, cos_sin: Tensor, interleaved: bool
    ) -> Tensor:
        num_heads, num_pairs = x.shape[1] // head_dim, cos_sin.shape[1] // 2
        num_vectors = len(x) * num_heads
        block_n = next_power_of_2(num_pairs)
        block_m = max(1, ELEMENTWISE_BLOCK // 2 // block_n)
        self.launch(
            kernels.rope, (ceil_div(num_vectors, block_m),),
            x, cos_sin, num_vectors, row_stride(x),
            NUM_HEADS=num_heads, HEAD_DIM=head_dim, ROPE_OFFSET=rope_offset, NUM_PAIRS=num_pairs,
            INTERLEAVED=interleaved, BLOCK_M=block_m, BLOCK_N=block_n,
        )  # fmt: skip
        return x

    def _launch_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        size = len(weight)
        num_vectors = x.numel() // size
        block_n = next_power_of_2(size)
        block_m = max(1, ELEMENTWISE_BLOCK // block_n)
        out = x.new_empty(x.shape)
        self.launch(
            kernels.norm, (ceil_div(num_vectors, block_m),),
            x, weight, bias, out, num_vectors, row_stride(x), float(eps),
            VECTORS_PER_ROW=x.shape[1] // size, SIZE=size, BLOCK_M=block_m, BLOCK_N=block_n,
            num_warps=4 if block_n <= 2 * ELEMENTWISE_BLOCK else 8,
        )  # fmt: skip
        return out
