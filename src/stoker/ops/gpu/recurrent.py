"""The causal convolution and linear attention on a GPU."""

import torch
from torch import Tensor

from stoker.intmath import ceil_div
from stoker.ops.gpu.base import MAX_REGISTERS, GpuBase, next_power_of_2, row_stride
from stoker.ops.gpu.kernels import recurrent as kernels
from stoker.ops.interface import ForwardBatch
from stoker.ops.interface.recurrent import RecurrentOps
from stoker.ops.reference.attention import PagedCache

# One warp holds a tile of the state in its registers, so its sums need no shared memory.
MAX_STATE_TILE = 2048
MIN_STATE_TILE = 512  # A tile takes several heads if they are smaller than this.
MAX_BLOCK_V = 16


class GpuRecurrent(GpuBase, RecurrentOps):
    """Each token's arithmetic is the same in any batch, so these are always batch-invariant."""

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, cache: PagedCache, batch: ForwardBatch
    ) -> Tensor:
        assert batch.state_slots
        read_slots, write_slots = batch.state_slots
        channels, kernel_size = cache.spec
        out = x.new_empty(x.shape, dtype=torch.float32)
        saved_conv_state = out.new_empty(len(read_slots), kernel_size, channels)
        sizes = {"KERNEL_SIZE": kernel_size, "SLOT_SIZE": cache.data.stride(0)}
        self._launch_elementwise(
            kernels.causal_conv1d, *x.shape,
            x, weight.contiguous(), cache.data, out, saved_conv_state,
            batch.seq_index, batch.query_start_loc, read_slots, len(x), row_stride(x),
            APPLY_SILU=False, **sizes,
        )  # fmt: skip
        self._launch_elementwise(
            kernels.write_conv_state, *x.shape,
            x, saved_conv_state, cache.data,
            batch.seq_index, batch.query_start_loc, write_slots, len(x), row_stride(x), **sizes,
        )  # fmt: skip
        return out

    def linear_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        decay: Tensor,
        beta: Tensor | None,
        cache: PagedCache,
        batch: ForwardBatch,
    ) -> Tensor:
        assert batch.state_slots
        read_slots, write_slots = batch.state_slots
        num_k_heads, num_v_heads, k_dim, v_dim = cache.spec
        block_k = next_power_of_2(k_dim)
        block_v = min(next_power_of_2(v_dim), MAX_BLOCK_V, max(1, MAX_STATE_TILE // block_k))
        block_h = min(next_power_of_2(num_v_heads), max(1, MIN_STATE_TILE // (block_k * block_v)))
        out = v.new_empty(v.shape)
        # Triton may compute the state twice, in two layouts, for the next token and for the slot.
        # Without fused multiply-adds, both are sure to round alike.
        self.launch(
            kernels.linear_attention,
            (len(read_slots), ceil_div(num_v_heads, block_h), ceil_div(v_dim, block_v)),
            q, k, v, decay, beta, cache.data, out, batch.query_start_loc, read_slots, write_slots,
            *map(row_stride, (q, k, v, decay)), 0 if beta is None else row_stride(beta),
            NUM_K_HEADS=num_k_heads, NUM_V_HEADS=num_v_heads, K_DIM=k_dim, V_DIM=v_dim,
            DECAY_PER_CHANNEL=decay.shape[1] > num_v_heads, SLOT_SIZE=cache.data.stride(0),
            BLOCK_H=block_h, BLOCK_K=block_k, BLOCK_V=block_v, num_warps=1, maxnreg=MAX_REGISTERS,
            enable_fp_fusion=False,
        )  # fmt: skip
        return out
