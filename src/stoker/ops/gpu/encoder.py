"""A text encoder's attention and pooling on a GPU."""

import torch
from torch import Tensor

from stoker.intmath import ceil_div
from stoker.ops.gpu.attention import MIN_DOT_SIZE, AttentionConfig
from stoker.ops.gpu.base import MAX_REGISTERS, GpuBase, next_power_of_2, row_stride
from stoker.ops.gpu.kernels import encoder as kernels
from stoker.ops.interface.encoder import EncoderAttentionSpec, EncoderBatch, EncoderOps, Reduction

REDUCE_BLOCK_M = 16
REDUCE_BLOCK_N = 64


class GpuEncoder(GpuBase, EncoderOps):
    """Tile shapes depend only on the model, so both operations are always batch-invariant."""

    def encoder_attention(
        self, q: Tensor, k: Tensor, v: Tensor, spec: EncoderAttentionSpec, batch: EncoderBatch
    ) -> Tensor:
        num_seqs = len(batch.lengths)
        block_d = next_power_of_2(spec.head_dim, MIN_DOT_SIZE)
        config = _attention_config(block_d, q.dtype)
        bias = None if spec.relative_bias is None else spec.relative_bias.contiguous()
        out = q.new_empty(q.shape)
        self.launch(
            kernels.encoder_attention, (len(q) // config.BLOCK_M + num_seqs, spec.num_heads),
            q, k, v, bias, out, batch.query_start_loc, num_seqs,
            row_stride(q), row_stride(k), row_stride(v), spec.head_dim**-0.5,
            NUM_HEADS=spec.num_heads, HEAD_DIM=spec.head_dim, WINDOW=spec.window,
            REACH=0 if bias is None else bias.shape[1] // 2, BLOCK_D=block_d,
            maxnreg=MAX_REGISTERS, **config._asdict(),
        )  # fmt: skip
        return out

    def reduce_rows(self, x: Tensor, starts: Tensor, stops: Tensor, reduction: Reduction) -> Tensor:
        width = x.shape[1]
        out = x.new_empty(len(starts), width, dtype=torch.float32)
        self.launch(
            kernels.reduce_rows, (len(starts), ceil_div(width, REDUCE_BLOCK_N)),
            x, starts.contiguous(), stops.contiguous(), out, row_stride(x),
            REDUCTION=reduction, WIDTH=width, BLOCK_M=REDUCE_BLOCK_M, BLOCK_N=REDUCE_BLOCK_N,
        )  # fmt: skip
        return out


def _attention_config(block_d: int, dtype: torch.dtype) -> AttentionConfig:
    """A tile that spills no register."""
    if dtype == torch.float32:
        return AttentionConfig(32, 32, num_warps=4 if block_d <= 64 else 8, num_stages=1)
    return AttentionConfig(64, 32, num_warps=4, num_stages=3)
