"""Addressing a token's row in the paged KV cache, and writing new keys and values to it."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.fp8 import exponent_to_scale, quantize_rows


@triton.jit
def row_pointers(
    cache: Value, block_table: Value, position: Value, mask: Value,
    PAGE_SIZE: constexpr, ROW_SIZE: constexpr, NUM_SCALES: constexpr = 0,
) -> Value:  # fmt: skip
    """Each position's row. In FP8, a block's rows are followed by NUM_SCALES exponents for each."""
    block = tl.load(block_table + position // PAGE_SIZE, mask, 0).to(tl.int64)
    rows = cache + (block * PAGE_SIZE + position % PAGE_SIZE) * ROW_SIZE
    if NUM_SCALES:
        rows += block * (PAGE_SIZE * NUM_SCALES)
    return rows


@triton.jit
def exponent_pointers(
    exponents: Value, block_table: Value, position: Value, mask: Value,
    PAGE_SIZE: constexpr, ROW_SIZE: constexpr, NUM_SCALES: constexpr,
) -> Value:  # fmt: skip
    """The exponent of each position's first FP8 scale. Its others follow, PAGE_SIZE apart."""
    block = tl.load(block_table + position // PAGE_SIZE, mask, 0).to(tl.int64)
    return exponents + block * (PAGE_SIZE * (ROW_SIZE + NUM_SCALES)) + position % PAGE_SIZE


@triton.jit
def apply_scales(rows: Value, exponents: Value, mask: Value) -> Value:
    """Upcast rows of an FP8 cache, times the scales whose exponents these pointers address."""
    return rows * exponent_to_scale(tl.load(exponents, mask, 0)).to(rows.dtype)[:, None]


@triton.jit(do_not_specialize=["num_tokens"])
def write_kv_cache(
    keys: Value, values: Value, cache: Value,
    seq_index: Value, positions: Value, block_ids: Value, seq_offsets: Value,
    num_tokens: Value, key_stride: Value, value_stride: Value,
    PAGE_SIZE: constexpr, ROW_SIZE: constexpr, KEY_OFFSET: constexpr,
    WIDTH: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
) -> None:  # fmt: skip
    """Writes keys at KEY_OFFSET in each token's row, and any values after them.

    A token at position -1 is padding, and is not written.
    """
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    position = tl.load(positions + token, token < num_tokens, -1)
    token_mask = position >= 0
    mask = token_mask & (column < WIDTH)
    seq = tl.load(seq_index + token, token_mask, 0)
    block_table = block_ids + tl.load(seq_offsets + seq, token_mask, 0)
    rows = row_pointers(cache, block_table, position, token_mask, PAGE_SIZE, ROW_SIZE)
    pointers = rows + KEY_OFFSET + column
    DTYPE: constexpr = cache.dtype.element_ty
    key = tl.load(keys + token * key_stride + column, mask, 0).to(tl.float32)
    if values is not None:
        # A masked key has weight zero, but zero times a non-finite value is NaN. So such a value
        # is stored as zero with a NaN key, which affects only the tokens that can see it.
        value = tl.load(values + token * value_stride + column, mask, 0).to(tl.float32)
        OVERFLOW: constexpr = 65520.0 if DTYPE == tl.float16 else 3.39e38
        is_finite = (tl.abs(key) < OVERFLOW) & (tl.abs(value) < OVERFLOW)
        key = tl.where(is_finite, key, float("nan"))
        tl.store(pointers + WIDTH, tl.where(is_finite, value, 0).to(DTYPE), mask)
    tl.store(pointers, key.to(DTYPE), mask)


@triton.jit(do_not_specialize=["num_tokens"])
def write_kv_cache_fp8(
    keys: Value, values: Value, cache: Value, exponents: Value,
    seq_index: Value, positions: Value, block_ids: Value, seq_offsets: Value,
    num_tokens: Value, key_stride: Value, value_stride: Value,
    PAGE_SIZE: constexpr, ROW_SIZE: constexpr, NUM_SCALES: constexpr,
    K_DIM: constexpr, V_DIM: constexpr, IS_MLA: constexpr,
    BLOCK_M: constexpr, BLOCK_K: constexpr, BLOCK_V: constexpr,
) -> None:  # fmt: skip
    """Quantizes and writes one head of BLOCK_M tokens, with a scale for each key and value.

    For MLA, `keys` is the compressed KV and `values` is the rotary key.
    """
    NUM_HEADS: constexpr = NUM_SCALES // 2
    token = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    head = tl.program_id(1)
    k, v = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    position = tl.load(positions + token, token < num_tokens, -1)
    token_mask = position >= 0
    key_mask, value_mask = token_mask & (k < K_DIM), token_mask & (v < V_DIM)
    key = tl.load(keys + token * key_stride + head * K_DIM + k, key_mask, 0).to(tl.float32)
    value = tl.load(values + token * value_stride + head * V_DIM + v, value_mask, 0).to(tl.float32)
    key_is_finite, value_is_finite = tl.abs(key) < float("inf"), tl.abs(value) < float("inf")
    if IS_MLA:
        value = tl.where(value_is_finite, value, float("nan"))
    else:  # As in `write_kv_cache`, a non-finite value is stored as a NaN key.
        key_is_finite &= value_is_finite
        value = tl.where(value_is_finite, value, 0)
    key = tl.where(key_is_finite, key, float("nan"))
    key, key_exponent = quantize_rows(key, keys.dtype.element_ty)
    value, value_exponent = quantize_rows(value, keys.dtype.element_ty)

    seq = tl.load(seq_index + token, token_mask, 0)
    block_table = block_ids + tl.load(seq_offsets + seq, token_mask, 0)
    rows = row_pointers(cache, block_table, position, token_mask, PAGE_SIZE, ROW_SIZE, NUM_SCALES)
    tl.store(rows + head * K_DIM + k, key, key_mask)
    tl.store(rows + NUM_HEADS * K_DIM + head * V_DIM + v, value, value_mask)
    scales = exponent_pointers(
        exponents, block_table, position, token_mask, PAGE_SIZE, ROW_SIZE, NUM_SCALES
    )
    tl.store(scales + head * PAGE_SIZE, key_exponent, token_mask)
    tl.store(scales + (NUM_HEADS + head) * PAGE_SIZE, value_exponent, token_mask)
