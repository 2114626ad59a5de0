"""One matmul kernel for dense, batched and MoE weights, in the formats of reference/storage.py.

Quantized weights are dequantized in registers, and multiplied in the activations' dtype. There is
no split-K: each output is one sum along the inputs, so it depends on no other row.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.fp8 import upcast


@triton.jit(do_not_specialize=["M", "num_experts"])
def matmul(
    x: Value, bias: Value, out: Value, sorted_pairs: Value, expert_offsets: Value,
    weight: Value, scales: Value, zeros: Value, perm: Value, global_scales: Value,
    weight_batch_stride: Value, scale_batch_stride: Value, zero_batch_stride: Value,
    perm_batch_stride: Value, global_scale_batch_stride: Value,
    M: Value, N: Value, K: Value, group_size: Value, num_experts: Value,
    x_stride: Value, out_stride: Value, x_batch_stride: Value, out_batch_stride: Value,
    BITS: constexpr, QTYPE: constexpr, OUTPUTS_PER_SCALE: constexpr, PAIRS_PER_TOKEN: constexpr,
    BLOCK_E: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr,
) -> None:  # fmt: skip
    """One tile of `x @ weight.T + bias`, with the matrix of this tile's head or expert.

    A batch stride leads to the next matrix of the stack, or to the next head in a row. For MoE,
    expert e computes the rows `sorted_pairs[expert_offsets[e] : expert_offsets[e + 1]]` of `out`,
    and PAIRS_PER_TOKEN consecutive rows of `out` read one row of `x`.
    """
    tile, matrix = tl.program_id(0), tl.program_id(2).to(tl.int64)
    if sorted_pairs is None:
        row = tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        row_mask = row < M
    else:
        expert = tl.arange(0, BLOCK_E)
        starts = tl.load(expert_offsets + expert, expert < num_experts, 0)
        ends = tl.load(expert_offsets + expert + 1, expert < num_experts, 0)
        num_tiles = tl.cdiv(ends - starts, BLOCK_M)
        is_earlier = tl.cumsum(num_tiles, 0) <= tile
        matrix = tl.sum(is_earlier.to(tl.int64), 0)
        if matrix >= num_experts:
            return
        tile -= tl.sum(tl.where(is_earlier, num_tiles, 0), 0)
        index = tl.load(expert_offsets + matrix) + tile * BLOCK_M + tl.arange(0, BLOCK_M)
        row_mask = index < tl.load(expert_offsets + matrix + 1)
        row = tl.load(sorted_pairs + index, row_mask, 0).to(tl.int64)
    x_rows = x + matrix * x_batch_stride + (row // PAIRS_PER_TOKEN * x_stride)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    DTYPE: constexpr = x.dtype.element_ty

    if scales is None:
        w_pointers = weight + matrix * weight_batch_stride + n.to(tl.int64) * K
        for k_start in range(0, K, BLOCK_K):
            k = k_start + tl.arange(0, BLOCK_K)
            w = tl.load(w_pointers + k[:, None], (k[:, None] < K) & (n < N), 0)
            acc = tl.dot(_load_x(x_rows, perm, k, row_mask, K), w, acc, "ieee")
    else:
        # A quantization block of 32 inputs is this many rows of bytes.
        BYTE_ROWS: constexpr = 4 * BITS
        byte_row = tl.arange(0, BLOCK_K // 32 * BYTE_ROWS)
        k_offsets = byte_row // BYTE_ROWS * 32 + byte_row % BYTE_ROWS
        w_pointers = weight + matrix * weight_batch_stride + byte_row[:, None] * N + n
        scales += matrix * scale_batch_stride
        if zeros is not None:
            zeros += matrix * zero_batch_stride
        if perm is not None:
            perm += matrix * perm_batch_stride
        for k_start in range(0, K, BLOCK_K):
            block_start = k_start + 32 * tl.arange(0, BLOCK_K // 32)[:, None]
            block_mask = (block_start < K) & (n < N)
            group = block_start // group_size
            scale_index = group * tl.cdiv(N, OUTPUTS_PER_SCALE) + n // OUTPUTS_PER_SCALE
            scale = _load_scales(scales + scale_index, block_mask, QTYPE, BYTE_ROWS)
            if zeros is None:
                zero = 0.0
            else:
                zero = tl.load(zeros + group * N + n, block_mask, 0).to(tl.float32)
                zero = _repeat_rows(zero, BYTE_ROWS)
            k = k_start + k_offsets
            qweight = tl.load(w_pointers, (k[:, None] < K) & (n < N), 0.0)
            if BITS == 4:
                low = (_decode_nibbles(qweight & 15, zero, QTYPE) * scale).to(DTYPE)
                acc = tl.dot(_load_x(x_rows, perm, k, row_mask, K), low, acc, "ieee")
                if QTYPE == "nvfp4":  # The high nibbles are the next group.
                    high_mask = (block_start + 16 < K) & (n < N)
                    scale = _load_scales(scales + scale_index + N, high_mask, QTYPE, BYTE_ROWS)
                high = (_decode_nibbles(qweight >> 4, zero, QTYPE) * scale).to(DTYPE)
                acc = tl.dot(_load_x(x_rows, perm, k + 16, row_mask, K), high, acc, "ieee")
            else:
                w = ((upcast(qweight, tl.float32) - zero) * scale).to(DTYPE)
                acc = tl.dot(_load_x(x_rows, perm, k, row_mask, K), w, acc, "ieee")
            w_pointers += BLOCK_K // 32 * BYTE_ROWS * N

    # Applied last, since without it an NVFP4 weight is exact in 16 bits.
    if global_scales is not None:
        acc *= tl.load(global_scales + matrix * global_scale_batch_stride + n, n < N, 0)
    if bias is not None:
        acc += tl.load(bias + n, n < N, 0)
    out_pointers = out + matrix * out_batch_stride + row[:, None] * out_stride + n
    tl.store(out_pointers, acc.to(out.dtype.element_ty), row_mask[:, None] & (n < N))


@triton.jit
def _load_x(x_rows: Value, perm: Value, k: Value, row_mask: Value, K: Value) -> Value:
    """Columns `k` of the activations, through GPTQ's act-order permutation if there is one."""
    column = k if perm is None else tl.load(perm + k, k < K, 0)
    return tl.load(x_rows + column[None, :], row_mask[:, None] & (k < K)[None, :], 0)


@triton.jit
def _load_scales(pointers: Value, mask: Value, QTYPE: constexpr, REPEATS: constexpr) -> Value:
    """The float32 factors of decoded weights, with each row repeated.

    FP4's scales are decoded with integer operations, which every architecture has. They include
    the 2 ** 14 by which `_decode_nibbles` is too small.
    """
    stored = tl.load(pointers, mask, 0)
    if QTYPE == "nvfp4":  # In a float16's bits, e4m3 is 2 ** 8 times too small.
        bits = stored.to(tl.uint16)
        half = ((bits & 127) << 7 | (bits & 128) << 8).to(tl.float16, bitcast=True)
        scale = half.to(tl.float32) * 2.0**22
    elif QTYPE == "mxfp4":
        scale = (tl.minimum(stored.to(tl.int32) + 14, 255) << 23).to(tl.float32, bitcast=True)
    else:
        scale = stored.to(tl.float32)
    return _repeat_rows(scale, REPEATS)


@triton.jit
def _decode_nibbles(nibbles: Value, zero: Value, QTYPE: constexpr) -> Value:
    """4-bit weights as float32. E2M1 goes through a float16's bits, and is 2 ** 14 too small."""
    if QTYPE == "int4":
        values = nibbles.to(tl.float32) - (8 + zero)
    else:
        bits = nibbles.to(tl.uint16)
        values = ((bits & 7) << 9 | (bits & 8) << 12).to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _repeat_rows(x: Value, REPEATS: constexpr) -> Value:
    """As torch's `repeat_interleave` along the rows."""
    repeated = tl.broadcast_to(x[:, None, :], (x.shape[0], REPEATS, x.shape[1]))
    return tl.reshape(repeated, (x.shape[0] * REPEATS, x.shape[1]))
