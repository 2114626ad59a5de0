"""The short convolution and linear attention on the C++ kernels."""

from torch import Tensor

from stoker.ops.cpu.attention import CpuAttention, CpuCache, state_batch
from stoker.ops.cpu.base import NO_VIEW, float_ptr, matrix_view, require
from stoker.ops.interface.forward_batch import ForwardBatch
from stoker.ops.interface.recurrent import RecurrentOps


class CpuRecurrent(CpuAttention, RecurrentOps):
    """The recurrent operations on the C++ kernels."""

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, cache: CpuCache, batch: ForwardBatch
    ) -> Tensor:
        channels, kernel_size = cache.spec
        fits = x.shape == (batch.positions.numel(), channels)
        require(
            fits and weight.shape == (kernel_size, channels), "channels that do not fit the state"
        )
        out = self._buffers.new(*x.shape)
        self._dispatcher.causal_conv1d(
            matrix_view(x), float_ptr(weight), cache.native, state_batch(batch), matrix_view(out)
        )
        return out

    def linear_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        cache: CpuCache,
        batch: ForwardBatch,
    ) -> Tensor:
        rows = batch.positions.numel()
        num_k_heads, num_v_heads, head_k_dim, head_v_dim = cache.spec
        require(
            q.shape == k.shape == (rows, num_k_heads * head_k_dim)
            and v.shape == (rows, num_v_heads * head_v_dim)
            and decay.shape in ((rows, num_v_heads), (rows, num_v_heads * head_k_dim))
            and (beta is None or beta.shape == (rows, num_v_heads))
            and num_v_heads % num_k_heads == 0,
            "heads that do not fit the state",
        )
        out = self._buffers.new(*v.shape)
        self._dispatcher.linear_attention(
            matrix_view(q),
            matrix_view(k),
            matrix_view(v),
            matrix_view(decay),
            NO_VIEW if beta is None else matrix_view(beta),
            cache.native,
            state_batch(batch),
            matrix_view(out),
        )
        return out
