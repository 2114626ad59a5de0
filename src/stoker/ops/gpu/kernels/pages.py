"""Finding a token's row in a paged cache, and writing it."""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language import tensor as Value

from stoker.ops.gpu.kernels.formats import quantize, scale_of


@triton.jit
def rows_at(
    cache: Value, table: Value, position: Value, live: Value,
    PAGE: constexpr, ROW: constexpr, SCALES: constexpr = 0,
) -> Value:  # fmt: skip
    """In FP8, a block's rows are followed by SCALES exponents for each."""
    block = tl.load(table + position // PAGE, live, 0).to(tl.int64)
    rows = cache + (block * PAGE + position % PAGE) * ROW
    if SCALES:
        rows += block * (PAGE * SCALES)
    return rows


@triton.jit
def exponents_at(
    exponents: Value, table: Value, position: Value, live: Value,
    PAGE: constexpr, ROW: constexpr, SCALES: constexpr,
) -> Value:  # fmt: skip
    """Of each token's first scale. Its others follow, PAGE apart."""
    block = tl.load(table + position // PAGE, live, 0).to(tl.int64)
    return exponents + block * (PAGE * (ROW + SCALES)) + position % PAGE


@triton.jit
def scaled(rows: Value, places: Value, live: Value) -> Value:
    """Widened rows of an FP8 cache, times the scales whose exponents are at `places`."""
    return rows * scale_of(tl.load(places, live, 0)).to(rows.dtype)[:, None]


@triton.jit(do_not_specialize=["rows"])
def store(
    keys: Value, values: Value, cache: Value,
    owners: Value, positions: Value, blocks: Value, tables: Value,
    rows: Value, key_stride: Value, value_stride: Value,
    PAGE: constexpr, ROW: constexpr, FIRST: constexpr, WIDTH: constexpr, TALL: constexpr,
    WIDE: constexpr,
) -> None:  # fmt: skip
    """Keys go FIRST values into the row, and any values follow. A row at position -1 is spare."""
    row = tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL)[:, None]
    at = tl.program_id(1) * WIDE + tl.arange(0, WIDE)[None, :]
    position = tl.load(positions + row, row < rows, -1)
    real = position >= 0
    live = real & (at < WIDTH)
    table = blocks + tl.load(tables + tl.load(owners + row, real, 0), real, 0)
    places = rows_at(cache, table, position, real, PAGE, ROW) + FIRST + at
    DTYPE: constexpr = cache.dtype.element_ty
    key = tl.load(keys + row * key_stride + at, live, 0).to(tl.float32)
    if values is not None:
        # A masked key weighs zero, and zero times a value that is not finite would not be zero.
        value = tl.load(values + row * value_stride + at, live, 0).to(tl.float32)
        LIMIT: constexpr = 65520.0 if DTYPE == tl.float16 else 3.39e38
        sound = (tl.abs(key) < LIMIT) & (tl.abs(value) < LIMIT)
        key = tl.where(sound, key, float("nan"))
        tl.store(places + WIDTH, tl.where(sound, value, 0).to(DTYPE), live)
    tl.store(places, key.to(DTYPE), live)


@triton.jit(do_not_specialize=["rows"])
def store_fp8(
    keys: Value, values: Value, cache: Value, exponents: Value,
    owners: Value, positions: Value, blocks: Value, tables: Value,
    rows: Value, key_stride: Value, value_stride: Value,
    PAGE: constexpr, ROW: constexpr, SCALES: constexpr, KEY: constexpr, VALUE: constexpr,
    LATENT: constexpr, TALL: constexpr, BK: constexpr, BV: constexpr,
) -> None:  # fmt: skip
    """One head of some rows. For a LATENT row, `keys` and `values` are its two parts."""
    HEADS: constexpr = SCALES // 2
    row, head = tl.program_id(0).to(tl.int64) * TALL + tl.arange(0, TALL)[:, None], tl.program_id(1)
    k, v = tl.arange(0, BK)[None, :], tl.arange(0, BV)[None, :]
    position = tl.load(positions + row, row < rows, -1)
    real = position >= 0
    key = tl.load(keys + row * key_stride + head * KEY + k, real & (k < KEY), 0).to(tl.float32)
    value = tl.load(values + row * value_stride + head * VALUE + v, real & (v < VALUE), 0)
    value = value.to(tl.float32)
    sound_key, sound_value = tl.abs(key) < float("inf"), tl.abs(value) < float("inf")
    if LATENT:
        value = tl.where(sound_value, value, float("nan"))
    else:  # As in `store`, a bad value is stored as a bad key.
        sound_key &= sound_value
        value = tl.where(sound_value, value, 0)
    key, key_exponent = quantize(tl.where(sound_key, key, float("nan")), keys.dtype.element_ty)
    value, value_exponent = quantize(value, keys.dtype.element_ty)

    table = blocks + tl.load(tables + tl.load(owners + row, real, 0), real, 0)
    places = rows_at(cache, table, position, real, PAGE, ROW, SCALES)
    tl.store(places + head * KEY + k, key, real & (k < KEY))
    tl.store(places + HEADS * KEY + head * VALUE + v, value, real & (v < VALUE))
    places = exponents_at(exponents, table, position, real, PAGE, ROW, SCALES)
    tl.store(places + head * PAGE, key_exponent, real)
    tl.store(places + (HEADS + head) * PAGE, value_exponent, real)
